// The NIXL back end MULTIRAIL. It holds no logic: each method is one call into Rust.
#include "layout.h"

namespace {

using namespace layout;
using std::string;

const multirail_nixl_t &rust = multirail_nixl;

multirail_list_t list(const string &text) { return {text.data(), text.size()}; }
multirail_list_t list(const Ranges &given) { return {given.ranges.data(), given.ranges.size()}; }
string text_of(multirail_list_t bytes) { return {static_cast<const char *>(bytes.start), bytes.len}; }

multirail_sink_t into(string &out) {
    return {&out, [](void *context, multirail_list_t, multirail_list_t text) noexcept {
                *static_cast<string *>(context) = text_of(text);
            }};
}

multirail_sink_t into(Notices &out) {
    return {&out, [](void *context, multirail_list_t sender, multirail_list_t text) noexcept {
                static_cast<Notices *>(context)->emplace_back(text_of(sender), text_of(text));
            }};
}

std::vector<Medium> media() { return {DRAM, VRAM}; }

// NIXL calls the virtual methods by their places, so their order is part of the layout.
class Backend {
public:
    Backend(const Start &start, multirail_agent *started)
        : fields{.backend = start.backend, .parameters = *start.parameters, .agent = start.agent}, agent(started) {}
    Backend(const Backend &) = delete;
    Backend &operator=(const Backend &) = delete;

    virtual ~Backend() { rust.stop(agent); }
    virtual bool reaches_peers() const { return true; }
    virtual bool reaches_itself() const { return true; }
    virtual bool has_notices() const { return true; }
    virtual std::vector<Medium> takes() const { return media(); }

    virtual int register_memory(const Published &range, const Medium &medium, multirail_memory *&out) {
        return rust.register_memory(agent, range.start, range.len, medium == VRAM, &out);
    }
    virtual int deregister(multirail_memory *memory) { return rust.deregister(memory); }
    virtual int connect(const string &peer) { return rust.connect(agent, list(peer)); }
    virtual int disconnect(const string &peer) { return rust.remove_peer(agent, list(peer)); }
    virtual int unload(multirail_memory *loaded) {
        rust.unload(loaded);
        return SUCCESS;
    }

    virtual int prepare(const Operation &operation, const Ranges &local, const Ranges &remote, const string &peer,
                        multirail_transfer *&out, const Options *) const {
        return rust.prepare(agent, list(peer), operation == WRITE, list(local), list(remote), &out);
    }
    virtual int post(const Operation &, const Ranges &, const Ranges &, const string &, multirail_transfer *&transfer,
                     const Options *options) const {
        if (options == nullptr || !options->has_notice) return rust.post(agent, transfer, nullptr);
        const multirail_list_t notice = list(options->notice);
        return rust.post(agent, transfer, &notice);
    }
    virtual int test(multirail_transfer *transfer) const { return rust.test(transfer); }
    virtual int release(multirail_transfer *transfer) const { return rust.release(transfer); }

    // Views are for transfers that a GPU kernel starts.
    virtual int view_remote() const { return NOT_SUPPORTED; }
    virtual int view_local() const { return NOT_SUPPORTED; }
    virtual void release_view() const {}

    virtual int publish(const multirail_memory *memory, string &out) const {
        rust.token(memory, into(out));
        return SUCCESS;
    }
    virtual int address(string &out) const {
        rust.address(agent, into(out));
        return SUCCESS;
    }
    virtual int add_peer(const string &peer, const string &published) {
        return rust.add_peer(agent, list(peer), list(published));
    }
    virtual int load(const Published &range, const Medium &, const string &, multirail_memory *&out) {
        return rust.load(list(range.text), range.start, &out);
    }
    virtual int load_own(const multirail_memory *memory, multirail_memory *&out) {
        out = rust.load_own(memory);
        return SUCCESS;
    }

    virtual int take_notices(Notices &out) { return rust.take_notices(agent, into(out)); }
    virtual int notify(const string &peer, const string &text) const {
        return rust.notify(agent, list(peer), list(text));
    }

    virtual int query_storage() const { return NOT_SUPPORTED; }
    virtual int estimate_cost() const { return NOT_SUPPORTED; }

private:
    Fields fields;
    multirail_agent *agent;
};

void *create(const Start *start) {
    const auto wanted = start->parameters->find("device");
    const string device = wanted == start->parameters->end() ? string() : wanted->second;
    multirail_agent *agent = nullptr;
    return rust.start(list(start->agent), list(device), &agent) == SUCCESS ? new Backend(*start, agent) : nullptr;
}

Plugin plugin{
    .version = 1,
    .create = create,
    .destroy = [](void *backend) { delete static_cast<Backend *>(backend); },
    .name = [] { return "MULTIRAIL"; },
    .release = [] { return MULTIRAIL_VERSION; },
    .parameters = [] { return Parameters{{"device", ""}}; },
    .media = media,
};

}  // namespace

// With no table, NIXL goes on without this back end.
extern "C" Plugin *nixl_plugin_init() { return rust.check_release() == SUCCESS ? &plugin : nullptr; }

extern "C" void nixl_plugin_fini() {}
