# What leaves the checkout: the installed tree, the source archive and the recorded interface.

VERSION := $(shell sed -n 's/^.define ONEHOP_VERSION_[A-Z]* //p' include/onehop.h | paste -sd .)
TARGET   = $(DESTDIR)$(PREFIX)
FINDERS := $(patsubst mk/%.in,$(BUILD)/package/%,$(wildcard mk/*.in))
ARCHIVE := $(BUILD)/onehop-$(VERSION).tar.gz
ABIDW   := abidw --headers-dir include --drop-private-types --exported-interfaces-only \
           --no-architecture --no-corpus-path --no-comp-dir-path --no-show-locs --no-elf-needed

MAN_PAGES := $(PROGRAMS:$(BUILD)/bin/%=$(BUILD)/man/%.1)
# One who installs under a home folder may have no right to install packages.
HELP2MAN  := $(shell command -v help2man)

.PHONY: man install install-built dist record-abi $(FINDERS)
$(FINDERS): $(BUILD)/package/%: mk/%.in
	mkdir -p $(@D) && rm -f $@
	sed 's/@VERSION@/$(VERSION)/; s/@SONAME@/$(SONAME)/; s|@PREFIX@|$(PREFIX)|' $< >$@

install: ## install missing packages, build, and install under DESTDIR and PREFIX
	@mk/install-packages $(BUILD_PACKAGES)
	@mk/install-packages help2man || true
	@$(MAKE) $(PARALLEL) -s install-built

$(BUILD)/man/%.1: $(BUILD)/bin/%
	mkdir -p $(@D)
	help2man --no-info --source 'onehop $(VERSION)' --output $@ $< \
	    --name "$$($< --help | sed -n '2,/^$$/p' | tr '\n' ' ' | sed 's/\. .*//')"

man: $(MAN_PAGES) ## the programs' manual pages, from their help, in build/man

install-built: all $(FINDERS) $(if $(HELP2MAN),$(MAN_PAGES))
ifneq ($(HELP2MAN),)
	install -D -m 644 -t "$(TARGET)/share/man/man1" $(MAN_PAGES)
else
	@echo "onehop: help2man was not found, so the manual pages are left out"
endif
	install -D -m 644 -t "$(TARGET)/include" include/onehop.h
ifneq ($(NVCC),)
	install -D -m 644 -t "$(TARGET)/include/onehop" include/onehop/device.cuh
	install -D -m 644 -t "$(TARGET)/include/onehop/detail" $(PROTOCOL) $(DIGEST)
endif
	install -D -m 644 -t "$(TARGET)/lib" $(STATIC_LIB) $(BUILD)/lib/$(SONAME) $(ADAPTERS)
	ln -sf $(SONAME) "$(TARGET)/lib/libonehop.so"
	install -D -t "$(TARGET)/bin" $(PROGRAMS)
	install -D -m 644 -t "$(TARGET)/lib/pkgconfig" $(filter %.pc,$(FINDERS))
	install -D -m 644 -t "$(TARGET)/lib/cmake/onehop" $(filter %.cmake,$(FINDERS))
	$(if $(DESTDIR)$(filter-out 0,$(shell id -u)),,-ldconfig)
	@echo "onehop: installed $(VERSION) under $(TARGET)"

dist: ## the tracked files, as build/onehop-VERSION.tar.gz
	@mkdir -p $(BUILD)
	@git ls-files -z --error-unmatch . >$(BUILD)/dist-files || \
	    { echo "onehop: make dist needs a git checkout" >&2; exit 1; }
	@tar -czf $(ARCHIVE) --transform 's,^,onehop-$(VERSION)/,S' --owner 0 --group 0 \
	    --null -T $(BUILD)/dist-files
	@echo $(ARCHIVE)

record-abi: $(SHARED_LIB) ## after a compatible change to onehop.h: update test/install/onehop.abi
	$(ABIDW) --out-file test/install/onehop.abi $<
