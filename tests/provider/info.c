/* The profiles, as libfabric 2.6 has them, and fi_getinfo. */
#include "strict.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <stdarg.h>
#include <stdio.h>

#define BASIC (FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY)
#define COMMON (FI_MSG | FI_RMA | FI_HMEM)
#define REACH (FI_LOCAL_COMM | FI_REMOTE_COMM)

const struct profile profiles[] = {
    {.provider = "efa", .fabric = "efa-direct", .caps = COMMON, .mode = FI_CONTEXT2,
     .mr_mode = BASIC | FI_MR_LOCAL | FI_MR_HMEM, .address_format = FI_ADDR_EFA, .address_len = 32, .key_size = 4,
     .cq_data_size = 4, .inject_max = 32, .send_max = 8928, .rma_max = 1 << 30, .depth = 512,
     .efa = true, .wait_fd = true, .writedata = true, .known_writers = true},
    /* Its newest releases have a wait object. The earlier ones are the harder case. */
    {.provider = "efa", .fabric = "efa", .caps = COMMON | FI_TAGGED, .tag_bits = 64,
     .mr_mode = BASIC | FI_MR_HMEM, .mr_mode_if_offered = FI_MR_LOCAL, .address_format = FI_ADDR_EFA,
     .address_len = 32, .key_size = 4, .cq_data_size = 4, .inject_max = 3928, .send_max = SIZE_MAX,
     .rma_max = SIZE_MAX, .depth = 512, .efa = true, .writedata = true, .numbered = true, .shared_memory = true},
    {.provider = "cxi", .fabric = "cxi", .caps = COMMON | FI_TAGGED, .tag_bits = 48,
     .mr_mode = FI_MR_ENDPOINT | FI_MR_ALLOCATED, .mr_mode_if_offered = FI_MR_PROV_KEY, .address_format = FI_ADDR_CXI,
     .address_len = 8, .key_size = 8, .cq_data_size = 8, .inject_max = 192, .send_max = UINT32_MAX,
     .rma_max = UINT32_MAX, .depth = 256, .wait_fd = true, .cached_keys = true, .reports_cancel = true},
    {.provider = "verbs;ofi_rxm", .fabric = "IB-0xfe80000000000000", .caps = COMMON | FI_TAGGED, .tag_bits = 64,
     .mr_mode = BASIC | FI_MR_HMEM, .mr_mode_if_offered = FI_MR_LOCAL, .address_format = FI_SOCKADDR_IN,
     .address_len = 16, .key_size = 4, .cq_data_size = 4, .inject_max = 192, .send_max = 1 << 30, .rma_max = 1 << 30,
     .depth = 128, .wait_fd = true, .writedata = true, .pins_writable = true, .layered = true},
    {0},
};

bool option(const char *word)
{
    const char *words = getenv("STRICT_FABRIC");
    return words && strstr(words, word);
}

void breach(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("provider rule broken: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    abort();
}

/* Open MPI 5 will not load without these two, whose declarations differ between releases. */
int refuse_to_open(void) __asm__("fi_open");
const char *describe_nothing(void) __asm__("fi_tostr");

int refuse_to_open(void)
{
    return -FI_ENOSYS;
}

const char *describe_nothing(void)
{
    return "";
}

uint32_t fi_version(void)
{
    const char *words = getenv("STRICT_FABRIC"), *release = words ? strstr(words, "release-") : NULL;
    unsigned major = 2, minor = 6;
    if (release)
        sscanf(release, "release-%u.%u", &major, &minor);
    return FI_VERSION(major, minor);
}

bool efa_before(const struct profile *profile, int major, int minor)
{
    return profile->efa && fi_version() < FI_VERSION(major, minor);
}

const char *fi_strerror(int code)
{
    return strerror(code);
}

struct fi_info *fi_dupinfo(const struct fi_info *original)
{
    RULE(!original, "fi_dupinfo at this symbol version drops the newer fields");
    struct fi_info *info = NEW(fi_info);
    info->tx_attr = NEW(fi_tx_attr);
    info->rx_attr = NEW(fi_rx_attr);
    info->ep_attr = NEW(fi_ep_attr);
    info->domain_attr = NEW(fi_domain_attr);
    info->fabric_attr = NEW(fi_fabric_attr);
    return info;
}

void fi_freeinfo(struct fi_info *info)
{
    for (struct fi_info *next; info; info = next) {
        next = info->next;
        void *parts[] = {info->src_addr, info->domain_attr->name, info->fabric_attr->name, info->fabric_attr->prov_name,
                         info->tx_attr, info->rx_attr, info->ep_attr, info->domain_attr, info->fabric_attr, info};
        for (size_t i = 0; i < sizeof parts / sizeof *parts; i++)
            free(parts[i]);
    }
}

/* The mode bits that come with an answer to these hints. */
static uint64_t mode_for(const struct profile *profile, const struct fi_info *hints)
{
    bool needed = option("old-nic") && hints->caps & FI_RMA;
    return profile->mode | (profile->known_writers && (needed || hints->mode & FI_RX_CQ_DATA) ? FI_RX_CQ_DATA : 0);
}

static int mr_mode_for(const struct profile *profile, const struct fi_info *hints)
{
    int all = profile->mr_mode | (profile->mr_mode_if_offered & hints->domain_attr->mr_mode);
    return hints->caps & FI_HMEM ? all : all & ~FI_MR_HMEM;
}

/* libfabric passes over a provider that states an older API than the caller asks for. */
static uint32_t api_of(const struct profile *profile)
{
    bool stale = fi_version() == FI_VERSION(1, 22) || fi_version() == FI_VERSION(2, 3);
    return stale && !strcmp(profile->provider, "cxi") ? FI_VERSION(1, 20) : fi_version();
}

static bool suits(const struct profile *profile, const struct fi_info *hints)
{
    const char *name = hints->fabric_attr->prov_name;
    uint64_t caps = (profile->caps | REACH) & ~(option("no-hmem") ? FI_HMEM : 0);
    return !(profile->known_writers && efa_before(profile, 2, 1)) && (!name || !strcmp(name, profile->provider)) &&
           hints->ep_attr->type == FI_EP_RDM && !(hints->caps & ~caps) && !(mode_for(profile, hints) & ~hints->mode) &&
           !(mr_mode_for(profile, hints) & ~hints->domain_attr->mr_mode) &&
           !(hints->tx_attr->msg_order & ~(profile->layered ? FI_ORDER_SAW : 0)) &&
           hints->domain_attr->data_progress != FI_PROGRESS_AUTO;
}

static struct fi_info *describe(const struct profile *profile, const struct ifaddrs *interface,
                                const struct fi_info *hints, uint32_t version)
{
    struct fi_info *info = fi_dupinfo(NULL);
    info->caps = hints->caps | (hints->caps & REACH ? 0 : REACH);
    info->mode = info->rx_attr->mode = mode_for(profile, hints);
    info->addr_format = profile->address_format;
    info->src_addrlen = profile->address_len;
    info->src_addr = memcpy(calloc(1, FI_NAME_MAX), interface->ifa_addr, sizeof(struct sockaddr_in));
    info->tx_attr->msg_order = hints->tx_attr->msg_order;
    info->tx_attr->inject_size = profile->inject_max;
    info->tx_attr->size = info->rx_attr->size = profile->depth;
    info->ep_attr->type = FI_EP_RDM;
    info->ep_attr->max_msg_size = hints->caps & FI_RMA ? profile->rma_max : profile->send_max;
    info->ep_attr->mem_tag_format = profile->tag_bits ? 0xaaaaaaaaaaaaaaaa >> (64 - profile->tag_bits) : 0;
    *info->domain_attr = (struct fi_domain_attr){
        .name = strdup(interface->ifa_name), .threading = FI_THREAD_DOMAIN, .av_type = FI_AV_TABLE,
        .mr_mode = mr_mode_for(profile, hints),
        .mr_key_size = mr_mode_for(profile, hints) & FI_MR_PROV_KEY ? profile->key_size : 4,
        .cq_data_size = profile->cq_data_size};
    *info->fabric_attr = (struct fi_fabric_attr){
        .name = strdup(profile->fabric), .prov_name = strdup(profile->provider), .api_version = version};
    return info;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
               struct fi_info **out)
{
    struct ifaddrs *interfaces;
    if (version > fi_version())
        return -FI_ENOSYS;
    if (node || service || flags || !hints || getifaddrs(&interfaces))
        return -FI_ENODATA;
    struct fi_info **end = out;
    *end = NULL;
    for (const struct profile *profile = profiles; profile->provider; profile++)
        for (struct ifaddrs *it = interfaces; it && version <= api_of(profile) && suits(profile, hints); it = it->ifa_next)
            if (it->ifa_addr && it->ifa_addr->sa_family == AF_INET && it->ifa_flags & IFF_UP) {
                *end = describe(profile, it, hints, version);
                end = &(*end)->next;
            }
    freeifaddrs(interfaces);
    return *out ? 0 : -FI_ENODATA;
}
