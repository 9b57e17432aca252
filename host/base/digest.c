#include "base/digest.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>

#include "base/error.h"

#define BLOCK_BYTES 64

typedef struct {
    uint32_t state[8];
    uint8_t block[BLOCK_BYTES];
    uint64_t bytes;
} hasher;

/* The fractions of the square roots and of the cube roots of the first primes. */
static const hasher fresh = {.state = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f,
                                       0x9b05688c, 0x1f83d9ab, 0x5be0cd19}};
static const uint32_t round_constants[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

static uint32_t rotate(uint32_t word, int bits)
{
    return word >> bits | word << (32 - bits);
}

static void compress(hasher *hash)
{
    uint32_t schedule[64];
    uint32_t v[8];

    memcpy(schedule, hash->block, BLOCK_BYTES);
    for (int i = 0; i < 16; i++)
        schedule[i] = __builtin_bswap32(schedule[i]);
    for (int i = 16; i < 64; i++) {
        uint32_t far = schedule[i - 15];
        uint32_t near = schedule[i - 2];
        schedule[i] = schedule[i - 16] + (rotate(far, 7) ^ rotate(far, 18) ^ far >> 3) +
                      schedule[i - 7] + (rotate(near, 17) ^ rotate(near, 19) ^ near >> 10);
    }
    memcpy(v, hash->state, sizeof v);
#pragma GCC unroll 8
    for (int i = 0; i < 64; i++) {
        uint32_t first = v[7] + (rotate(v[4], 6) ^ rotate(v[4], 11) ^ rotate(v[4], 25)) +
                         ((v[4] & v[5]) ^ (~v[4] & v[6])) + round_constants[i] + schedule[i];
        uint32_t second = (rotate(v[0], 2) ^ rotate(v[0], 13) ^ rotate(v[0], 22)) +
                          ((v[0] & v[1]) ^ (v[0] & v[2]) ^ (v[1] & v[2]));
#pragma GCC unroll 7
        for (int j = 7; j > 0; j--)
            v[j] = v[j - 1];
        v[4] += first;
        v[0] = first + second;
    }
    for (int i = 0; i < 8; i++)
        hash->state[i] += v[i];
}

static void add(hasher *hash, const void *data, size_t bytes)
{
    for (size_t i = 0; i < bytes; i++) {
        hash->block[hash->bytes++ % BLOCK_BYTES] = ((const uint8_t *)data)[i];
        if (hash->bytes % BLOCK_BYTES == 0)
            compress(hash);
    }
}

static oh_digest finish(hasher *hash)
{
    uint64_t bits = __builtin_bswap64(hash->bytes * 8);
    oh_digest digest;

    add(hash, "\x80", 1);
    while (hash->bytes % BLOCK_BYTES != BLOCK_BYTES - sizeof bits)
        add(hash, "", 1);
    add(hash, &bits, sizeof bits);
    for (int i = 0; i < 8; i++)
        hash->state[i] = __builtin_bswap32(hash->state[i]);
    memcpy(digest.bytes, hash->state, sizeof digest);
    return digest;
}

oh_digest oh_hash(const void *data, size_t bytes)
{
    hasher hash = fresh;

    add(&hash, data, bytes);
    return finish(&hash);
}

static hasher keyed(const oh_digest *key, uint8_t pad)
{
    hasher hash = fresh;

    for (size_t i = 0; i < BLOCK_BYTES; i++)
        add(&hash, &(uint8_t){i < sizeof *key ? key->bytes[i] ^ pad : pad}, 1);
    return hash;
}

oh_digest oh_sign(const oh_digest *key, const char *purpose, const void *data, size_t bytes)
{
    hasher inner = keyed(key, 0x36);
    hasher outer = keyed(key, 0x5c);

    add(&inner, purpose, strlen(purpose) + 1);
    add(&inner, data, bytes);
    oh_digest digest = finish(&inner);
    add(&outer, &digest, sizeof digest);
    return finish(&outer);
}

bool oh_digest_equal(const oh_digest *left, const oh_digest *right)
{
    volatile uint8_t difference = 0;

    for (size_t i = 0; i < sizeof *left; i++)
        difference |= left->bytes[i] ^ right->bytes[i];
    return !difference;
}

void oh_digest_hex(const oh_digest *digest, char text[OH_HEX_BYTES])
{
    for (size_t i = 0; i < OH_HEX_BYTES / 2; i++)
        snprintf(text + 2 * i, 3, "%02x", digest->bytes[i]);
}

onehop_status oh_random(oh_digest *digest)
{
    while (getrandom(digest, sizeof *digest, 0) < 0)
        if (errno != EINTR)
            return oh_fail(ONEHOP_ERR_SYSTEM, "the system gives no random bytes: %m");
    return ONEHOP_OK;
}
