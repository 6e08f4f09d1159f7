# Each target first installs the tools that it lacks; see scripts/with-tools.

.PHONY: build demo test loom memcheck

build:
	scripts/with-tools cargo build --release --locked

demo: build
	$(or $(CARGO_TARGET_DIR),target)/release/multirail bench

test:
	scripts/with-tools --tests cargo test --locked
	for example in stream async_service one_sided tagged; do \
	    timeout 120 scripts/with-tools cargo run --locked --quiet --example $$example || exit; \
	done
	scripts/with-tools --tests scripts/test-libfabric2
	scripts/with-tools --tests scripts/mpi-test

loom:
	scripts/with-tools cargo test --locked --lib --target-dir target/loom --config 'build.rustflags=["--cfg=multirail_loom"]' -p multirail loom_tests

# Needs valgrind. Some tests forget requests on purpose, so leaks are not looked for.
memcheck:
	scripts/with-tools --tests cargo test --locked --test api \
	    --config 'target."cfg(unix)".runner="valgrind -q --error-exitcode=9 --fair-sched=yes"' \
	    -- --test-threads 1
