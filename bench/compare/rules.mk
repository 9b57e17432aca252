# Debian's names. A peer whose compiler is missing is left out, and the table says so.
COMPARE_PEERS := $(foreach peer,openmpi mpich,$(if $(shell command -v mpicc.$(peer)),$(peer)))

# -march=native keeps the rewriting of inputs, which is subtracted, short. The library is as built.
$(BUILD)/compare/%: bench/compare/compare.c $(STATIC_LIB)
	@mkdir -p $(@D)
	mpicc.$* $(OH_CPPFLAGS) $(OH_CFLAGS) -O3 -march=native -o $@ $^

.PHONY: compare-run
compare-run: $(addprefix $(BUILD)/compare/,$(COMPARE_PEERS))
	@bench/compare/run.sh $(BUILD)/compare $(COMPARE_PEERS)
