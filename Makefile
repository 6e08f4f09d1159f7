# Each target first installs the tools that it lacks; see scripts/with-tools.

.PHONY: build all nixl demo install uninstall deb wheel test test-long loom memcheck

# docs/install.md describes these, and PREFIX, DESTDIR, LIBDIR, OPENMPI_DIR and ALIASES.
PROFILE := release
BUILD := yes
NIXL := yes
PORTABLE := yes
MPICC ?= mpicc
OPENMPI = $(shell $(MPICC) -E -include openmpi/shim.h -x c /dev/null >/dev/null 2>&1 && echo yes || echo no)

target := $(or $(CARGO_TARGET_DIR),target)
WHEEL_DIR := $(target)/wheels
built := $(target)/$(PROFILE:dev=debug)
products = BUILT='$(built)' NIXL='$(NIXL)' OPENMPI='$(OPENMPI)' MPICC='$(MPICC)'

build:
	scripts/with-tools cargo build --profile $(PROFILE) --locked

nixl:
	$(MAKE) -C nixl PROFILE=$(PROFILE)

all: build
	$(if $(filter yes,$(NIXL)),$(MAKE) nixl)
	$(if $(filter yes,$(OPENMPI)),$(MAKE) -C openmpi PROFILE=$(PROFILE))

demo: build
	$(built)/multirail bench

install deb: $(if $(filter no,$(BUILD)),,all)
	$(products) scripts/$@

ifeq ($(PORTABLE),yes)
wheel:
	$(if $(filter no,$(BUILD)),,scripts/build-portable)
	scripts/pack_wheel.py --manylinux '$(target)/portable/release' '$(WHEEL_DIR)'
else
wheel: $(if $(filter no,$(BUILD)),,build nixl)
	scripts/pack_wheel.py '$(built)' '$(WHEEL_DIR)'
endif

uninstall:
	scripts/install --remove

test:
	scripts/with-tools --tests cargo test --locked
	MULTIRAIL_SHARED_MEMORY=false scripts/with-tools --tests cargo test --locked --test api --test tagged
	for example in stream async_service one_sided kv_mover tagged; do \
	    timeout 120 scripts/with-tools cargo run --locked --quiet --example $$example || exit; \
	done
	scripts/with-tools --tests scripts/test-libfabric2
	scripts/with-tools --tests scripts/mpi-test
	scripts/with-tools --tests scripts/mpi-test --open-mpi-5
	scripts/with-tools --tests scripts/nixl-test
	scripts/with-tools --tests scripts/test-beds
	scripts/with-tools --tests cargo test --locked --test nccl
	scripts/test-install

# Every case on every release of libfabric, NCCL and NIXL, and the outside suites of MPI at every size.
test-long:
	MULTIRAIL_TEST_ALL=1 scripts/with-tools --tests scripts/mpi-test mpi4py hpcc
	MULTIRAIL_TEST_ALL=1 scripts/with-tools --tests scripts/mpi-test --open-mpi-5 mpi4py hpcc
	MULTIRAIL_TEST_ALL=1 scripts/with-tools --tests scripts/nixl-test
	MULTIRAIL_TEST_ALL=1 scripts/with-tools --tests scripts/test-beds
	MULTIRAIL_TEST_ALL=1 scripts/with-tools --tests cargo test --locked --test nccl

loom:
	scripts/with-tools cargo test --locked --lib --profile loom --config 'build.rustflags=["--cfg=multirail_loom"]' -p multirail loom_tests

# Needs valgrind. Some tests forget requests on purpose, so leaks are not looked for.
memcheck:
	scripts/with-tools --tests cargo test --locked --test api \
	    --config 'target."cfg(unix)".runner="valgrind -q --error-exitcode=9 --fair-sched=yes"' \
	    -- --test-threads 1
