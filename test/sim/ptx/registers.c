/* PTX names thousands of registers, and a row takes 256 bytes in every warp. A linear scan over
 * live intervals brings them down to about what a GPU would use. */
#include "program.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    uint32_t first, last; /* instructions */
    ptx_operand name;
} interval;

typedef struct {
    const ptx_program *program;
    size_t words;       /* in a set of registers */
    uint32_t *label_of; /* by instruction: which set of `at_label` is its own, or 0 */
    uint64_t *at_label; /* the registers live on entry to each branch target */
    uint64_t *live;
    interval *intervals;
} liveness;

static void touch(liveness *state, size_t name, uint32_t at)
{
    interval *span = &state->intervals[name];
    span->first = at < span->first ? at : span->first;
    span->last = at > span->last ? at : span->last;
}

static void touch_live(liveness *state, uint32_t at)
{
    for (size_t word = 0; word < state->words; word++)
        for (uint64_t bits = state->live[word]; bits; bits &= bits - 1)
            touch(state, word * 64 + __builtin_ctzll(bits), at);
}

static void use(liveness *state, ptx_operand name, uint32_t at)
{
    if (name < 0)
        return;
    state->live[name / 64] |= UINT64_C(1) << name % 64;
    touch(state, name, at);
}

/* Turns what is live after an instruction into what is live before it. */
static void step_back(liveness *state, uint32_t at)
{
    const ptx_instruction *in = &state->program->code[at];
    if (in->role == ROLE_BRANCH || in->role == ROLE_EXIT) {
        if (in->guard < 0)
            memset(state->live, 0, state->words * sizeof *state->live);
        for (uint32_t i = 0; i < in->target_count; i++) {
            uint32_t label = state->label_of[state->program->targets[in->first_target + i]];
            for (size_t word = 0; word < state->words; word++)
                state->live[word] |= state->at_label[label * state->words + word];
        }
        touch_live(state, at);
    }
    for (int i = 0; i < in->result_count; i++) {
        touch(state, in->results[i], at);
        if (in->guard < 0)
            state->live[in->results[i] / 64] &= ~(UINT64_C(1) << in->results[i] % 64);
    }
    for (int i = 0; i < in->source_count; i++)
        use(state, in->sources[i], at);
    use(state, in->guard, at);
}

/* Returns whether any set changed. */
static bool sweep(liveness *state)
{
    bool changed = false;
    size_t bytes = state->words * sizeof *state->live;
    for (uint32_t at = state->program->length; at-- > 0;) {
        step_back(state, at);
        if (!state->label_of[at])
            continue;
        uint64_t *known = &state->at_label[state->label_of[at] * state->words];
        changed |= memcmp(known, state->live, bytes) != 0;
        memcpy(known, state->live, bytes);
        touch_live(state, at);
    }
    touch_live(state, 0);
    return changed;
}

static interval *find_intervals(const ptx_program *program)
{
    liveness state = {.program = program, .words = program->register_count / 64 + 1};
    uint32_t labels = 1;
    state.label_of = ptx_allocate(program->length, sizeof *state.label_of);
    for (uint32_t i = 0; i < program->target_count; i++)
        if (!state.label_of[program->targets[i]])
            state.label_of[program->targets[i]] = labels++;
    state.at_label = ptx_allocate(labels * state.words, sizeof *state.at_label);
    state.live = ptx_allocate(state.words, sizeof *state.live);
    state.intervals = ptx_allocate(program->register_count, sizeof *state.intervals);
    for (uint32_t name = 0; name < program->register_count; name++)
        state.intervals[name] = (interval){UINT32_MAX, 0, (ptx_operand)name};
    while (sweep(&state))
        continue;
    free(state.label_of);
    free(state.at_label);
    free(state.live);
    return state.intervals;
}

static int by_start(const void *left, const void *right)
{
    const interval *a = left, *b = right;
    return a->first != b->first ? (a->first > b->first) - (a->first < b->first) : a->name - b->name;
}

static void rename_operands(ptx_operand *operands, int count, const ptx_operand *row_of)
{
    for (int i = 0; i < count; i++)
        if (operands[i] >= 0)
            operands[i] = row_of[operands[i]];
}

void ptx_allocate_registers(ptx_program *program)
{
    uint32_t names = program->register_count, rows = 0;
    interval *intervals = find_intervals(program);
    ptx_operand *row_of = ptx_allocate(names, sizeof *row_of);
    uint32_t *busy_until = ptx_allocate(names, sizeof *busy_until);
    qsort(intervals, names, sizeof *intervals, by_start);
    for (uint32_t i = 0; i < names && intervals[i].first != UINT32_MAX; i++) {
        uint32_t row = 0;
        while (row < rows && busy_until[row] >= intervals[i].first)
            row++;
        rows += row == rows;
        busy_until[row] = intervals[i].last;
        row_of[intervals[i].name] = (ptx_operand)row;
    }
    for (uint32_t at = 0; at < program->length; at++) {
        ptx_instruction *in = &program->code[at];
        rename_operands(in->results, in->result_count, row_of);
        rename_operands(in->sources, in->source_count, row_of);
        rename_operands(&in->guard, 1, row_of);
    }
    program->register_count = rows;
    free(busy_until);
    free(row_of);
    free(intervals);
}
