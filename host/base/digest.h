/* SHA-256 (FIPS 180-4), HMAC (RFC 2104) and randomness: what proves that a peer has the secret. */
#ifndef OH_BASE_DIGEST_H
#define OH_BASE_DIGEST_H

#include <stdbool.h>

#include "onehop.h"

typedef struct {
    uint8_t bytes[32];
} oh_digest;

oh_digest oh_hash(const void *data, size_t bytes);

/* The HMAC of `purpose`, its terminating zero and `data`. A proof for one purpose serves no other.
 */
oh_digest oh_sign(const oh_digest *key, const char *purpose, const void *data, size_t bytes);

/* In constant time. */
bool oh_digest_equal(const oh_digest *left, const oh_digest *right);

/* The first 128 bits. */
#define OH_HEX_BYTES 33
void oh_digest_hex(const oh_digest *digest, char text[OH_HEX_BYTES]);

/* The first 64 bits. */
static inline uint64_t oh_digest_number(oh_digest digest)
{
    uint64_t number;

    __builtin_memcpy(&number, digest.bytes, sizeof number);
    return number;
}

onehop_status oh_random(oh_digest *digest);

#endif
