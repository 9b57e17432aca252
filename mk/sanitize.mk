# The suites under the compiler's sanitizers. Any one target runs so too:
#     make test-faults SANITIZE=thread

SANITIZERS := address,undefined thread

LONG_TESTS += test-long-sanitize
.PHONY: test-long-sanitize test-quick-sanitize
test-long-sanitize test-quick-sanitize: test-%-sanitize:
	@failed=0; for each in $(SANITIZERS); do \
	    $(MAKE) $(PARALLEL) -s sanitized-$*-builds SANITIZE=$$each && \
	    $(MAKE) $(AGAIN) sanitized-$* SANITIZE=$$each || failed=1; \
	done; exit $$failed

ifdef SANITIZE

# A report goes to a file, since a rank's stderr may be hidden, and its death may be expected.
REPORTS := $(abspath $(BUILD))/reports
export ASAN_OPTIONS  := log_path=$(REPORTS)/asan
export UBSAN_OPTIONS := log_path=$(REPORTS)/ubsan:print_stacktrace=1
export TSAN_OPTIONS  := log_path=$(REPORTS)/tsan
# The drop-in is preloaded, and so comes before the sanitizer's own library.
ASAN_OPTIONS += verify_asan_link_order=0
# GCC 12's leak check misreads the thread-local blocks of libraries that were opened, and crashes.
ASAN_OPTIONS += intercept_tls_get_addr=0
# This plug-in of hwloc's leaks, and is closed by the time that a suppression could name it.
export HWLOC_PLUGINS_BLACKLIST := hwloc_pci
# Tests fork beside a communicator's threads. A sleep at exit would cost each rank a second.
TSAN_OPTIONS += die_after_fork=0 atexit_sleep_ms=0
# For a test that starts from an empty environment.
SANITIZER_SETTINGS := $(foreach name,ASAN UBSAN TSAN,$(name)_OPTIONS='$($(name)_OPTIONS)')
# Python cannot load a sanitized library, and the MPI libraries have reports of their own.
export PYTEST_ADDOPTS := $(addprefix --deselect test/,conformance/test_reference.py \
    conformance/test_small_floats.py conformance/test_invariance.py conformance/test_quantisers.py \
    unit/test_compare.py dropin/test_loading.py dropin/test_real_nccl.py \
    dropin/test_behaviour.py::test_a_world_too_large_for_onehop_has_children_that_are_not \
    probe/test_paths.py::test_the_table_is_what_the_library_does)
# The leak check at exit never ends in a process that can open no more files.
PYTEST_ADDOPTS += --deselect test/unit/test_rank_processes.py::test_one_rank_out_of_descriptors

# The PTX interpreter stands for the hardware, and would take most of the time. The CPU's loops touch
# only a rank's own buffers and shared slots, and TSan cannot follow a slot between two mappings.
UNINSTRUMENTED := $(if $(NVCC),$(SIM_PTX_OBJECTS)) \
                  $(if $(filter thread,$(SANITIZE)),$(call objects,$(wildcard kernels/cpu/*.c)))
MAKE_PLAIN      = $(MAKE) $(AGAIN) -s SANITIZE= BUILD=$(PLAIN_BUILD)

.PHONY: plain-objects
plain-objects:
	@+$(MAKE_PLAIN) $(UNINSTRUMENTED:$(BUILD)/%=$(PLAIN_BUILD)/%)

$(UNINSTRUMENTED): $(BUILD)/%: plain-objects
	@mkdir -p $(@D) && cp -u $(PLAIN_BUILD)/$* $@

$(BUILD)/obj/%.fatbin: %.cu $(GPU_SOURCES)
	@+$(MAKE_PLAIN) $(PLAIN_BUILD)/obj/$*.fatbin
	@mkdir -p $(@D) && cp $(PLAIN_BUILD)/obj/$*.fatbin $@

# Otherwise each of these takes a minute to compile. ASan covers the checks that UBSan leaves out.
$(call objects,$(wildcard kernels/cpu/*.c)): override CFLAGS += -Og -g1 \
    --param asan-instrumentation-with-call-threshold=0 --param asan-stack=0 \
    -fno-sanitize=null,nonnull-attribute,pointer-overflow,object-size

SANITIZED_long  := $(filter test-unit test-conformance test-faults test-sim test-soak test-programs \
                       test-system-faults test-dropin test-probe,$(TESTS))
SANITIZED_quick := sanitized-slice

.PHONY: sanitized-long sanitized-quick sanitized-long-builds sanitized-quick-builds sanitized-slice
sanitized-long-builds: all $(CONFORMANCE) $(SOAK) $(FAULTS) $(UNIT_TESTS) $(if $(NVCC),sim)
sanitized-quick-builds: $(CONFORMANCE) $(if $(NVCC),sim)

sanitized-long sanitized-quick: sanitized-%:
	@rm -rf $(REPORTS) && mkdir -p $(REPORTS)
	@$(MAKE) $(AGAIN) -j1 -k $(SANITIZED_$*) BUILD=$(PLAIN_BUILD); failed=$$?; \
	    ! grep -rh '' $(REPORTS) && exit $$failed

SLICE := -n 3 --layout threads --effort quick --max-buffer-bytes 128K 'reuse/*' 'rmsnorm/batches*' \
         groups 'mismatch/*counts*' 'failures/*abort*' 'failures/*leaves*'
sanitized-slice: sanitized-quick-builds
	$(CONFORMANCE) $(SLICE)
	$(if $(NVCC),LD_LIBRARY_PATH=$(SIM_DIR) $(CONFORMANCE) --device cuda $(SLICE))

endif
