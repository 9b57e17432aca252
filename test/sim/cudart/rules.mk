# The stand-in CUDA runtime, and an ordinary nvcc program that tests it.

SIM_CUDART      := $(SIM_DIR)/libcudart.so.13
SIM_CUDART_TEST := $(BUILD)/test/sim-runtime
SIM_FILES       += $(SIM_CUDART)
TEST_BUILDS     += $(SIM_CUDART) $(SIM_CUDART_TEST)

# A library loads only if all that it names exists. So each function of the real runtime that the
# stand-in lacks is there too, and fails.
SIM_CUDART_ABSENT := $(BUILD)/obj/test/sim/cudart/absent.c
$(SIM_CUDART_ABSENT): test/sim/cudart/rules.mk
	@mkdir -p $(@D)
	nm -D --defined-only $(CUDA_HOME)/lib64/libcudart.so | \
	    sed -n 's/.* T \(cuda[A-Za-z0-9_]*\).*/ABSENT(\1)/p' >$@

$(SIM_CUDART): $(call objects,$(wildcard test/sim/cudart/*.c) test/sim/driver/base.c) $(SIM_CUDA) \
               $(SIM_CUDART_ABSENT) test/sim/cudart/absent.h test/sim/cudart/exports.map
	$(LINK) -shared -fPIC -I. -include $(filter %.h,$^) $(filter-out %.map %.h,$^) \
	    -Wl,-soname,$(@F),--version-script=test/sim/cudart/exports.map \
	    -Wl,-rpath,'$$ORIGIN',-Bsymbolic,-z,nodelete,--no-undefined

# Linked with the real runtime, so that the stand-in must match its ABI.
$(SIM_CUDART_TEST): test/sim/tests/runtime_test.cu
	@mkdir -p $(@D)
	$(NVCC) -Werror all-warnings -gencode arch=compute_75,code=compute_75 -cudart shared $< -o $@ -lcmocka \
	    $(if $(SANITIZE),-Xcompiler -fsanitize=$(firstword $(subst $(comma), ,$(SANITIZE))))
