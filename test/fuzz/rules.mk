# Each fuzz_*.c is a libFuzzer target, with its first inputs in seeds/.

FUZZ_CC      ?= clang
FUZZ_SECONDS ?= 120
FUZZ_DIR     := $(BUILD)/fuzz
FUZZ_TARGETS := $(patsubst test/fuzz/fuzz_%.c,%,$(wildcard test/fuzz/fuzz_*.c))
FUZZERS      := $(FUZZ_TARGETS:%=$(FUZZ_DIR)/%)
FUZZ_FLAGS   := -O1 -gline-tables-only -pthread -fsanitize=address,undefined -fno-sanitize-recover=all
FUZZED       := $(patsubst %.c,$(FUZZ_DIR)/obj/%.o, \
                    $(wildcard host/base/*.c host/team/*.c) host/core/call.c \
                    host/topo/machine.c host/plan/tuning_text.c)

# The library gets network.c's stand-ins for these, so that no input can reach a real socket or name.
FAKED := socket bind listen accept4 connect getaddrinfo getrandom ppoll clock_gettime
$(FUZZED): FUZZ_RENAMES := -U_FORTIFY_SOURCE $(foreach name,$(FAKED),-D$(name)=fake_$(name))

$(FUZZ_DIR)/obj/%.o: %.c
	@mkdir -p $(@D)
	$(FUZZ_CC) -std=c11 -D_GNU_SOURCE -I. -Iinclude -Ihost $(FUZZ_FLAGS) $(FUZZ_RENAMES) \
	    -fsanitize=fuzzer-no-link -MMD -MP -c $< -o $@
-include $(shell find $(FUZZ_DIR)/obj -name '*.d' 2>/dev/null)

# Counting the compares of a hash would only slow it down.
$(FUZZ_DIR)/obj/host/base/digest.o: FUZZ_FLAGS += -O2 -fno-sanitize-coverage=trace-cmp

$(FUZZERS): $(FUZZ_DIR)/%: $(FUZZ_DIR)/obj/test/fuzz/fuzz_%.o $(FUZZ_DIR)/obj/test/fuzz/network.o $(FUZZED)
	$(FUZZ_CC) $(FUZZ_FLAGS) -fsanitize=fuzzer -o $@ $^

# Every word that the parsers know.
$(FUZZ_DIR)/words: host/base/settings.c host/base/text.c host/team/launcher.c host/plan/tuning_text.c
	mkdir -p $(@D) && grep -ho '"[[:alnum:]_ -]*"' $^ | tr -d '"' | tr ' ' '\n' | sort -u | sed -n 's/..*/"&"/p' >$@

TEST_BUILDS += $(FUZZERS) $(FUZZ_DIR)/words
TESTS       += test-fuzz

.PHONY: test-fuzz fuzz-run
test-fuzz: $(FUZZERS) $(FUZZ_DIR)/words ## the same 1,500 inputs for each fuzzer
	rm -rf $(FUZZ_DIR)/quick
	test/fuzz/run $(FUZZ_DIR) quick "$(FUZZ_TARGETS)" -seed=1 -runs=1500

fuzz-run: $(FUZZERS) $(FUZZ_DIR)/words
	test/fuzz/run $(FUZZ_DIR) corpus "$(FUZZ_TARGETS)" -max_total_time=$(FUZZ_SECONDS)
