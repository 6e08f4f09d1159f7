// Puts the stand-in under NCCL when both are loaded.
//
// NVIDIA's libnccl.so.2 has the CUDA runtime linked in, so no other library can replace its functions by name. But it
// keeps its symbol table. Each cuda* function listed there gets a jump to the stand-in's function of the same name, in
// this process's memory only.
#include "attach.h"

#include <cctype>
#include <cstdint>
#include <cstring>
#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <span>
#include <string_view>
#include <sys/mman.h>
#include <unistd.h>

#include "support.h"

namespace {

int version;
const int *function_ids;

// Machine code for x86-64.
struct __attribute__((packed)) Jump {
    uint8_t load_rax[2] = {0x48, 0xb8};
    const void *target;
    uint8_t jump_to_rax[2] = {0xff, 0xe0};
};

struct __attribute__((packed)) JumpWithArgument {
    uint8_t load_rdi[2] = {0x48, 0xbf};
    const char *argument;
    Jump jump;
};

void report_missing(const char *name) {
    DIE("NCCL called %s, which the stand-in lacks", name);
}

template <class Code> void overwrite(std::span<char> function, const Code &code) {
    // The few functions that are this short are themselves jumps to others.
    if (function.size() < sizeof code)
        return;
    char *page = function.data() - uintptr_t(function.data()) % getpagesize();
    size_t len = function.data() + sizeof code - page;
    if (mprotect(page, len, PROT_READ | PROT_WRITE | PROT_EXEC))
        DIE("cannot make NCCL's code writable: %m");
    memcpy(function.data(), &code, sizeof code);
    mprotect(page, len, PROT_READ | PROT_EXEC);
}

void redirect(std::span<char> function, const char *name) {
    if (void *own = own_function(name))
        overwrite(function, Jump{.target = own});
    else
        overwrite(function, JumpWithArgument{.argument = name, .jump = {.target = (void *)report_missing}});
}

// It stays mapped, since report_missing prints names from it.
const char *map_file(const char *path) {
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    void *file = mmap(nullptr, lseek(fd, 0, SEEK_END), PROT_READ, MAP_PRIVATE, fd, 0);
    if (file == MAP_FAILED)
        DIE("cannot read %s: %m", path);
    close(fd);
    return (const char *)file;
}

void redirect_runtime(const Dl_info &nccl) {
    const char *file = map_file(nccl.dli_fname);
    auto *header = (const Elf64_Ehdr *)file;
    std::span sections((const Elf64_Shdr *)(file + header->e_shoff), header->e_shnum);
    for (const Elf64_Shdr &table : sections) {
        if (table.sh_type != SHT_SYMTAB)
            continue;
        std::span symbols((const Elf64_Sym *)(file + table.sh_offset), table.sh_size / sizeof(Elf64_Sym));
        for (const Elf64_Sym &symbol : symbols) {
            std::string_view name = file + sections[table.sh_link].sh_offset + symbol.st_name;
            char *address = (char *)nccl.dli_fbase + symbol.st_value;
            if (name == "ncclDevFuncRowToId")
                function_ids = (const int *)address;
            if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && name.starts_with("cuda") && isupper(name.data()[4]))
                redirect({address, symbol.st_size}, name.data());
        }
        return;
    }
    DIE("%s has no symbol table", nccl.dli_fname);
}

__attribute__((constructor)) void attach() {
    auto get_version = (int (*)(int *))dlsym(RTLD_DEFAULT, "ncclGetVersion");
    Dl_info nccl;
    if (!get_version || !dladdr((void *)get_version, &nccl))
        DIE("the program is not linked with libnccl.so.2");
    get_version(&version);
    redirect_runtime(nccl);
}

} // namespace

int nccl_version() {
    return version;
}

const int *nccl_function_ids() {
    return function_ids;
}

void *own_function(const char *name) {
    static void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    return dlsym(self, name);
}
