# The stand-in CUDA runtime, and an ordinary nvcc program that tests it.

SIM_CUDART      := $(SIM_DIR)/libcudart.so.13
SIM_CUDART_TEST := $(BUILD)/test/sim-runtime
SIM_FILES       += $(SIM_CUDART)
TEST_BUILDS     += $(SIM_CUDART) $(SIM_CUDART_TEST)

$(SIM_CUDART): $(call objects,$(wildcard test/sim/cudart/*.c) test/sim/driver/base.c) $(SIM_CUDA) \
               test/sim/cudart/exports.map
	$(LINK) -shared $(filter-out %.map,$^) -Wl,-soname,$(@F),--version-script=test/sim/cudart/exports.map \
	    -Wl,-rpath,'$$ORIGIN',-Bsymbolic,-z,nodelete,--no-undefined

# Linked with the real runtime, so that the stand-in must match its ABI.
$(SIM_CUDART_TEST): test/sim/tests/runtime_test.cu
	@mkdir -p $(@D)
	$(NVCC) -Werror all-warnings -gencode arch=compute_75,code=compute_75 -cudart shared $< -o $@ -lcmocka \
	    $(if $(SANITIZE),-Xcompiler -fsanitize=$(firstword $(subst $(comma), ,$(SANITIZE))))
