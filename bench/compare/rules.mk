# Debian's names. A peer whose compiler is missing is left out, and its column stays empty.
COMPARE_PEERS    := $(foreach peer,openmpi mpich,$(if $(shell command -v mpicc.$(peer)),$(peer)))
COMPARE_JOBS     := $(addprefix $(BUILD)/compare/,$(COMPARE_PEERS))
COMPARE_PROGRAMS := $(COMPARE_JOBS) $(BUILD)/compare/report

# -march=native keeps the rewriting of inputs, which is subtracted, short, and the limit's reads
# wide. The library is as built.
$(COMPARE_JOBS): $(BUILD)/compare/%: $(filter-out %/report.c,$(wildcard bench/compare/*.[ch])) $(STATIC_LIB)
	@mkdir -p $(@D)
	mpicc.$* $(OH_CPPFLAGS) $(OH_CFLAGS) $(filter -fsanitize=%,$(CFLAGS)) -O3 -march=native -o $@ $(filter-out %.h,$^) -ljansson

$(BUILD)/compare/report: $(call objects,bench/compare/report.c) $(STATIC_LIB)
	$(LINK) $^ -ljansson

TEST_BUILDS += $(COMPARE_PROGRAMS)

.PHONY: compare-run
compare-run: $(COMPARE_PROGRAMS)
	@bench/compare/run.sh $(BUILD)/compare $(COMPARE_PEERS)
