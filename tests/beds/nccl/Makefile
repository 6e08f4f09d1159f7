# Builds the stand-in GPU and the rank program into OUT. One build serves every release of NCCL.

OUT ?= $(or $(CARGO_TARGET_DIR),../../../target)/nccl-bed
CXXFLAGS = -std=gnu++20 -O2 -g1 -Wall -Wextra -Werror -pthread -fPIC -MMD

objects = $(patsubst %.cc,$(OUT)/%.o,$(wildcard $(addsuffix /*.cc,$1)))

all: $(OUT)/bin/rank $(OUT)/lib/libnvidia-ml.so.1 $(OUT)/lib/libplugins.so

$(OUT)/%.o: %.cc Makefile
	@mkdir -p $(@D)
	$(CXX) $(CXXFLAGS) -c $< -o $@

$(OUT)/lib/libcuda.so.1: $(call objects,cuda kernels)
	@mkdir -p $(@D)
	$(CXX) -shared -pthread -Wl,-soname,libcuda.so.1,-Bsymbolic $^ -ldl -o $@

$(OUT)/lib/libplugins.so: $(call objects,plugins)
	@mkdir -p $(@D)
	$(CXX) -shared $^ -o $@

# One library is both, so that the two agree about the GPUs. Older releases of NCCL open the driver as libcuda.so.
$(OUT)/lib/libnvidia-ml.so.1: | $(OUT)/lib/libcuda.so.1
	ln -sf libcuda.so.1 $(@D)/libcuda.so
	ln -sf libcuda.so.1 $@

# LD_LIBRARY_PATH picks the release at run time.
$(OUT)/bin/rank: $(call objects,rank) $(OUT)/lib/libcuda.so.1
	@mkdir -p $(@D)
	$(CXX) -pthread $^ "$$(./install 2.30.7)/libnccl.so.2" -o $@

-include $(wildcard $(OUT)/*/*.d)
.PHONY: all
.DELETE_ON_ERROR:
