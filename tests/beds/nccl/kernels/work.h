// The two kinds of work that a channel does.
#pragma once

#include "fibers.h"
#include "layout.h"

// One of a kernel's independent lanes. It has connections of its own to each peer.
struct Channel {
    int id;
    const CommHeader *comm;
    const ChannelHeader *header;
};

// Adds a task for this channel's part of the send, and one for its part of the receive.
void plan_point_to_point(const Channel &channel, const PointToPointWork &work, Tasks &tasks);

// Does this channel's share of an ncclDevWorkColl.
void run_collective(const Channel &channel, const char *work, int function_id);
