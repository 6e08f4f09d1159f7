# Builds mca_mtl_multirail.so for the Open MPI that MPICC belongs to. See docs/open-mpi.md.

MPICC ?= mpicc
PROFILE ?= release
CFLAGS ?= -O2 -g
# Selecting the command gives dependencies the features that `make build` has built them with, so nothing is built twice.
CARGO_FLAGS ?= --package multirail-openmpi --package multirail-cli --lib

root := $(abspath ..)
built := $(abspath $(or $(CARGO_TARGET_DIR),$(root)/target))/$(PROFILE:dev=debug)
OUT ?= $(built)/openmpi

# Open MPI's inline free lists use a 16-byte compare-and-swap.
machine_flags := $(if $(filter x86_64,$(shell uname -m)),-mcx16)
# Open MPI unloads components in MPI_Finalize, and ours leaves an exit handler behind.
link_flags := -Wl,-z,defs,-z,nodelete,--gc-sections,--version-script=exports.map
# Open MPI 5 has no libopen-rte, and takes the address exchange straight from PMIx.
runtime_library = $(if $(findstring MPI 4.,$(shell $(MPICC) --showme:version 2>&1)),-lopen-rte,-lpmix)

sources := buffered.c buffers.c component.c errors.c hooks.c peers.c transfer.c
archive := $(built)/libmultirail_openmpi.a

.PHONY: all component
all:
	$(root)/scripts/with-tools --open-mpi cargo build --locked --profile $(PROFILE) --target-dir $(dir $(built)) \
		--manifest-path $(root)/Cargo.toml $(CARGO_FLAGS)
	$(MAKE) --no-print-directory component

component: $(OUT)/mca_mtl_multirail.so

$(OUT)/mca_mtl_multirail.so: $(sources) $(wildcard *.h) exports.map Makefile $(archive)
	mkdir -p $(OUT)
	$(MPICC) -Wall $(CPPFLAGS) $(CFLAGS) $(machine_flags) -fPIC -shared -o $@ $(sources) $(archive) \
		$(LDFLAGS) $(link_flags) -lopen-pal $(runtime_library) -lpthread -ldl -lm
