# The stand-in NCCL. It needs the nccl.h of 2.28 or later: the toolkit's, or else the packaged one.

SIM_NCCL         := $(SIM_DIR)/libnccl.so.2
SIM_NCCL_OBJECTS := $(call objects,$(wildcard test/sim/nccl/*.c))
SIM_FILES        += $(SIM_NCCL)
TEST_BUILDS      += $(SIM_NCCL)

PACKAGED_NCCL = "$$($(PYTHON) -c 'import nvidia.nccl as n; print(*n.__path__)')"

# Whatever includes nccl.h is built after $(NCCL_HEADER).
NCCL_HEADER := $(BUILD)/include/nccl.h
OH_CPPFLAGS := -isystem $(dir $(NCCL_HEADER)) $(OH_CPPFLAGS)

ifneq ($(shell grep -ls ncclCommRevoke $(CUDA_HOME)/include/nccl.h),)
$(NCCL_HEADER):
	mkdir -p $(@D) && cp $(CUDA_HOME)/include/nccl.h $@
else
$(NCCL_HEADER): | $(filter $(VENV)/%,$(PYTHON))
	mkdir -p $(@D) && cp $(PACKAGED_NCCL)/include/nccl.h $@
endif

SIM_NCCL_USERS := $(wildcard test/sim/nccl/*.c test/sim/tests/nccl_*.c)
$(call objects,$(SIM_NCCL_USERS)) $(SIM_NCCL_USERS:%=$(BUILD)/lint/%.ok): | $(NCCL_HEADER)
$(call objects,test/sim/nccl/arithmetic.c): FILE_FLAGS := -O3 -fno-trapping-math $(SIM_PTX_VECTORS)

# No -Bsymbolic: as in the real one, its calls to its own public functions can be interposed.
$(SIM_NCCL): $(SIM_NCCL_OBJECTS) $(call objects,$(addprefix test/sim/driver/,base.c wakeup.c machine.c)) \
             $(SIM_CUDA) test/sim/nccl/exports.map
	$(LINK) -shared $(filter-out %.map,$^) -Wl,-soname,$(@F),--version-script=test/sim/nccl/exports.map \
	    -Wl,-rpath,'$$ORIGIN',-z,nodelete,--no-undefined -ljansson -ldl -lm
