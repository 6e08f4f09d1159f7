# Each target first installs the tools that it lacks; see scripts/with-tools.

.PHONY: build demo test

build:
	scripts/with-tools cargo build --release --locked

demo: build
	$(or $(CARGO_TARGET_DIR),target)/release/multirail bench

test:
	scripts/with-tools --tests cargo test --locked
	scripts/with-tools --tests scripts/test-libfabric2
	scripts/with-tools --tests scripts/mpi-test
