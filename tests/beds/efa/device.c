/* The list of NICs, and what each says about itself. */
#include "fake_efa.h"

/* verbs.h wraps these in macros. */
#undef ibv_get_device_list
#undef ibv_query_port

enum { AMAZON_VENDOR_ID = 0x1d0f, FIRST_EFA_PART_ID = 0xefa0, FIRST_PCI_BUS = 16, WIDTH_4X = 2, SPEED_25_GBIT = 32 };

static struct ibv_device devices[NICS_MAX];

int nic_of(const struct ibv_context *context) {
    return context->device - devices;
}

union ibv_gid gid_of(int nic) {
    return (union ibv_gid){.raw = {0xfe, 0x80, [14] = 0xef, [15] = nic}};
}

static void start(void) {
    join_bed();
    const char *name_format = getenv("FAKE_EFA_NAME") ?: "rdmap%ds0";
    const char *sysfs = getenv("SYSFS_PATH") ?: "/sys";
    for (int nic = 0; nic < settings.nics; nic++) {
        struct ibv_device *device = &devices[nic];
        snprintf(device->name, sizeof device->name, name_format, FIRST_PCI_BUS + nic);
        snprintf(device->ibdev_path, sizeof device->ibdev_path, "%s/class/infiniband/%d", sysfs, nic);
    }
    start_nic_thread();
}

struct ibv_device **ibv_get_device_list(int *count) {
    static pthread_once_t started = PTHREAD_ONCE_INIT;
    pthread_once(&started, start);
    struct ibv_device **list = calloc(settings.nics + 1, sizeof *list);
    for (int nic = 0; nic < settings.nics; nic++)
        list[nic] = &devices[nic];
    if (count)
        *count = settings.nics;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) {
    free(list);
}

const char *ibv_get_device_name(struct ibv_device *device) {
    return device->name;
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct ibv_context *context = malloc(sizeof *context);
    *context = (struct ibv_context){
        .device = device,
        .ops = {.post_recv = post_receives, .post_send = post_sends, .req_notify_cq = arm_cq},
        .cmd_fd = -1,
        .async_fd = -1,
    };
    return context;
}

int ibv_close_device(struct ibv_context *context) {
    free(context);
    return 0;
}

int ibv_query_device(UNUSED struct ibv_context *context, struct ibv_device_attr *attributes) {
    *attributes = (struct ibv_device_attr){
        .fw_ver = "0.0.0.0",
        .max_mr_size = 96ul << 30,
        .vendor_id = AMAZON_VENDOR_ID,
        .vendor_part_id = FIRST_EFA_PART_ID + settings.generation,
        .max_qp = QPS_MAX,
        .max_qp_wr = SEND_QUEUE_MAX,
        .max_sge = SEND_SGES_MAX,
        .max_cq = CQS_MAX,
        .max_cqe = CQ_ENTRIES,
        .max_mr = MRS_MAX,
        .max_pd = 256,
        .phys_port_cnt = 1,
    };
    return 0;
}

static uint32_t capabilities(void) {
    uint32_t bits = EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID;
    if (settings.generation >= WITH_RDMA_READ)
        bits |= EFADV_DEVICE_ATTR_CAPS_RDMA_READ | EFADV_DEVICE_ATTR_CAPS_RNR_RETRY;
    if (settings.generation >= WITH_RDMA_WRITE)
        bits |= EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE;
    if (settings.generation >= WITH_UNSOLICITED_WRITE)
        bits |= EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV;
    return bits;
}

int efadv_query_device(UNUSED struct ibv_context *context, struct efadv_device_attr *attributes, uint32_t size) {
    struct efadv_device_attr ours = {
        .max_sq_wr = SEND_QUEUE_MAX,
        .max_rq_wr = RECEIVE_QUEUE_MAX,
        .max_sq_sge = SEND_SGES_MAX,
        .max_rq_sge = 3,
        .inline_buf_size = INLINE_MAX,
        .device_caps = capabilities(),
        .max_rdma_size = settings.generation >= WITH_RDMA_READ ? RDMA_SIZE_MAX : 0,
    };
    memcpy(attributes, &ours, size < sizeof ours ? size : sizeof ours);
    return 0;
}

/* A cut NIC stays active, as one does whose packets are lost further along. */
int ibv_query_port(UNUSED struct ibv_context *context, UNUSED uint8_t port, struct _compat_ibv_port_attr *out) {
    struct ibv_port_attr *attributes = (struct ibv_port_attr *)out;
    attributes->state = IBV_PORT_ACTIVE;
    attributes->max_mtu = IBV_MTU_4096;
    attributes->active_mtu = IBV_MTU_4096;
    attributes->max_msg_sz = MTU;
    attributes->active_width = WIDTH_4X;
    attributes->active_speed = SPEED_25_GBIT;
    attributes->gid_tbl_len = 1;
    return 0;
}

int ibv_query_gid(struct ibv_context *context, UNUSED uint8_t port, UNUSED int index, union ibv_gid *gid) {
    *gid = gid_of(nic_of(context));
    return 0;
}

int ibv_fork_init(void) {
    return 0;
}

enum ibv_fork_status ibv_is_fork_initialized(void) {
    return IBV_FORK_UNNEEDED;
}
