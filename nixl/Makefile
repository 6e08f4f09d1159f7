# Builds libplugin_MULTIRAIL.so, the NIXL back end. It needs nothing of NIXL's. See docs/nixl.md.

PROFILE ?= release
CXXFLAGS ?= -O2 -g
# Selecting the command gives dependencies the features that `make build` has built them with, so nothing is built twice.
CARGO_FLAGS ?= --package multirail-nixl --package multirail-cli --lib

root := $(abspath ..)
built := $(abspath $(or $(CARGO_TARGET_DIR),$(root)/target))/$(PROFILE:dev=debug)
OUT ?= $(built)/nixl

version := $(shell sed -n 's/^version = "\(.*\)"/\1/p' $(root)/Cargo.toml)
# NIXL unloads its back ends, and ours leaves an exit handler behind.
link_flags := -Wl,-z,defs,-z,nodelete,--gc-sections,--version-script=exports.map
archive := $(built)/libmultirail_nixl.a

.PHONY: all backend
all:
	$(root)/scripts/with-tools --nixl cargo build --locked --profile $(PROFILE) --target-dir $(dir $(built)) \
		--manifest-path $(root)/Cargo.toml $(CARGO_FLAGS)
	$(MAKE) --no-print-directory backend

backend: $(OUT)/libplugin_MULTIRAIL.so

$(OUT)/libplugin_MULTIRAIL.so: backend.cc $(wildcard *.h) exports.map Makefile $(archive)
	mkdir -p $(OUT)
	$(CXX) -std=c++20 -Wall -Wextra -DMULTIRAIL_VERSION='"$(version)"' $(CPPFLAGS) $(CXXFLAGS) -fPIC -shared -o $@ \
		backend.cc $(archive) $(LDFLAGS) $(link_flags) -lpthread -ldl -lm
