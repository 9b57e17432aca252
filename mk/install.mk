VERSION := $(shell sed -n 's/^.define ONEHOP_VERSION_[A-Z]* //p' include/onehop.h | paste -sd .)

.PHONY: install
install: $(STATIC_LIB) $(SHARED_LIB) $(ADAPTERS) $(PROGRAMS) ## the header, libraries and programs, under DESTDIR and PREFIX
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/include" include/onehop.h
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/lib" $(STATIC_LIB) $(BUILD)/lib/$(SONAME) $(ADAPTERS)
	ln -sf $(SONAME) "$(DESTDIR)$(PREFIX)/lib/libonehop.so"
	install -D -t "$(DESTDIR)$(PREFIX)/bin" $(PROGRAMS)
	mkdir -p "$(DESTDIR)$(PREFIX)/lib/pkgconfig"
	printf '%s\n' "prefix=$(PREFIX)" '' 'Name: onehop' 'Description: Small collectives in one hop' \
	    'Version: $(VERSION)' 'Cflags: -I$${prefix}/include' 'Libs: -L$${prefix}/lib -lonehop' \
	    'Libs.private: -pthread' >"$(DESTDIR)$(PREFIX)/lib/pkgconfig/onehop.pc"
