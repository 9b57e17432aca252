// All-reduce, residual add and RMSNorm. A lane owns whole rows. It all-reduces as many as fit into
// shared memory, in however many rounds that takes, and then normalises them one by one.
#include "steps.cuh"

extern __shared__ uint4 row_store[];

// Rounded sums, and then the rows with their residuals.
struct Stored {
    uint32_t first;

    OH_DEVICE Vector load(uint32_t i) const
    {
        uint4 v = row_store[first + i];
        return {{v.x, v.y, v.z, v.w}};
    }

    OH_DEVICE void store(uint32_t i, const Vector &v) const
    {
        row_store[first + i] = make_uint4(v.words[0], v.words[1], v.words[2], v.words[3]);
    }
};

// Consecutive rows as vectors, from vector `first` on, each row padded to a whole number of them.
template <bool Whole>
struct PaddedRows {
    Span<Whole> row;
    uint32_t row_vectors, first;

    OH_DEVICE Vector load(uint32_t i) const
    {
        i += first;
        return Whole ? row.load(i) : row.part(i / row_vectors, row.bytes).load(i % row_vectors);
    }
};

template <class Format, bool Whole>
class Normaliser
{
    static constexpr uint32_t element_bytes = OH_VECTOR_BYTES / Format::count;
    const oh_arguments &args;
    const oh_rmsnorm_arguments &norm;

  public:
    OH_DEVICE explicit Normaliser(const oh_arguments &arguments)
        : args(arguments), norm(arguments.rmsnorm)
    {
    }

    OH_DEVICE Span<Whole> row_of(uint64_t buffer, uint64_t row) const
    {
        uint32_t bytes = norm.hidden_size * element_bytes;
        return {buffer + row * bytes, bytes};
    }

    // What `run` will read, fetched while the peers' data is on its way.
    OH_DEVICE void prefetch(uint64_t row, uint32_t rows) const
    {
        auto fetch = [&](uint64_t address, uint32_t bytes) {
            OH_NO_UNROLL
            for (uint32_t i = threadIdx.x * 32; i < bytes; i += blockDim.x * 32)
                ptx::prefetch(address + i);
        };
        Span<Whole> residual = row_of(norm.residual_in, row);
        fetch(norm.weight, residual.bytes);
        fetch(residual.address, norm.residual_in ? rows * residual.bytes : 0);
    }

    // For the whole block. Thread t takes vectors t, t + 512 and so on (a block has 512 data
    // threads if a row has more vectors), a warp adds its threads' sums in a butterfly, and the
    // warps' sums are added in order. So the tree depends only on the hidden size.
    OH_DEVICE void run(uint64_t row, Stored stored, bool is_data_thread) const
    {
        uint32_t vectors = is_data_thread ? norm.row_vectors : 0;
        float scale = norm.output_fp8 ? __uint_as_float(ptx::load_word(norm.fp8_scale)) : 1;
        float squares = 0;
        Vector first = {};

        each_vector<false>(args, vectors, [&](uint32_t i) {
            Vector z = add_residual(row, i, stored.load(i));
            OH_UNROLL
            for (int e = 0; e < Format::count; e++)
                squares += Format::widen(z, e) * Format::widen(z, e);
            if (i == threadIdx.x)
                first = z;
            else
                stored.store(i, z);
        });
        OH_UNROLL
        for (int distance = OH_WARP_THREADS / 2; distance > 0; distance /= 2)
            squares += __shfl_xor_sync(~0u, squares, distance);
        // The longest row fills shared memory, so a warp's sum takes the place of a vector that is
        // now in a register.
        if (threadIdx.x % OH_WARP_THREADS == 0 && threadIdx.x < vectors)
            row_store[stored.first + threadIdx.x].x = __float_as_uint(squares);
        __syncthreads();

        float total = 0;
        OH_UNROLL
        for (uint32_t i = 0; i < OH_MAX_DATA_THREADS; i += OH_WARP_THREADS)
            total += i < vectors ? __uint_as_float(row_store[stored.first + i].x) : 0;
        float factor = 1 / sqrtf(total / norm.hidden_size + norm.epsilon);
        each_vector<false>(args, vectors, [&](uint32_t i) {
            write(row, i, i == threadIdx.x ? first : stored.load(i), factor, scale);
        });
    }

    OH_DEVICE void fail(uint64_t row, uint64_t rows) const
    {
        uint64_t first = row * norm.hidden_size, count = rows * norm.hidden_size;
        if (args.output)
            fill_with_nan(args.output + first * element_bytes, count * element_bytes);
        if (norm.residual_out)
            fill_with_nan(norm.residual_out + first * element_bytes, count * element_bytes);
        if (norm.output_fp8)
            fill_with_nan(norm.output_fp8 + first, count);
    }

  private:
    OH_DEVICE Vector add_residual(uint64_t row, uint32_t i, Vector z) const
    {
        if (norm.residual_in) {
            Vector residual = row_of(norm.residual_in, row).load(i);
            float sums[Format::count];
            OH_UNROLL
            for (int e = 0; e < Format::count; e++)
                sums[e] = Format::widen(z, e) + Format::widen(residual, e);
            z = narrow<Format>(sums);
        }
        if (norm.residual_out)
            row_of(norm.residual_out, row).store(i, z);
        return z;
    }

    OH_DEVICE void write(uint64_t row, uint32_t i, const Vector &z, float factor, float scale) const
    {
        Vector weight = row_of(norm.weight, 0).load(i);
        float values[Format::count];
        OH_UNROLL
        for (int e = 0; e < Format::count; e++)
            values[e] =
                Format::widen(z, e) * factor * (Format::widen(weight, e) + norm.weight_bias);
        Vector y = narrow<Format>(values);
        if (args.output)
            row_of(args.output, row).store(i, y);
        if (norm.output_fp8)
            write_fp8(row, i * Format::count, y, scale);
    }

    OH_DEVICE void write_fp8(uint64_t row, uint32_t column, const Vector &y, float scale) const
    {
        float values[Format::count];
        Vector packed = {};
        OH_UNROLL
        for (int e = 0; e < Format::count; e++)
            values[e] = Format::widen(y, e) / scale;
        OH_UNROLL
        for (int w = 0; w < Format::count / 4; w++)
            packed.words[w] =
                norm.fp8_dtype == ONEHOP_F8E4M3 ? E4M3::narrow(values, w) : E5M2::narrow(values, w);

        uint64_t address = norm.output_fp8 + row * norm.hidden_size + column;
        if (!Whole)
            store_bytes(address, packed, min(norm.hidden_size - column, Format::count));
        else if (Format::count == 8)
            ptx::store_pair(address, packed.words[0], packed.words[1]);
        else
            ptx::store_word(address, packed.words[0]);
    }
};

template <class Format, bool Whole>
OH_DEVICE void rmsnorm(const oh_arguments &args)
{
    const oh_rmsnorm_arguments &norm = args.rmsnorm;
    const Normaliser<Format, Whole> normaliser(args);
    const uint64_t begin = blockIdx.x * norm.lane_rows;
    const uint64_t end = min(begin + norm.lane_rows, norm.rows);
    Lane lane(args);

    for (uint64_t row = begin;; row += norm.pass_rows) {
        bool is_last_pass = end - row <= norm.pass_rows;
        uint32_t rows = is_last_pass ? end - row : norm.pass_rows;
        uint32_t vectors = rows * norm.row_vectors;
        normaliser.prefetch(row, rows);

        uint32_t at = 0;
        do {
            uint32_t count = min(vectors - at, args.round_vectors);
            PaddedRows<Whole> input{normaliser.row_of(args.input, row), norm.row_vectors, at};
            lane.round(row == begin && at == 0, is_last_pass && at + count == vectors, [&] {
                if (args.shard_factor)
                    two_shot<Sum<Format>, false>(lane, input, Stored{at}, count);
                else
                    one_shot<Sum<Format>, false>(lane, input, Stored{at}, count);
            });
            at += count;
        } while (at < vectors && !lane.has_failed());
        if (lane.has_failed())
            return normaliser.fail(begin, end - begin);

        OH_NO_UNROLL
        for (uint32_t i = 0; i < rows; i++)
            normaliser.run(row + i, Stored{i * norm.row_vectors}, lane.is_data_thread());
        if (is_last_pass)
            return;
        __syncthreads();
    }
}

OH_KERNEL(rmsnorm_f16_any, rmsnorm<F16, false>)
OH_KERNEL(rmsnorm_f32_any, rmsnorm<F32, false>)
OH_KERNEL(rmsnorm_bf16_any, rmsnorm<BF16, false>)
OH_KERNEL(rmsnorm_f16, rmsnorm<F16, true>)
OH_KERNEL(rmsnorm_f32, rmsnorm<F32, true>)
OH_KERNEL(rmsnorm_bf16, rmsnorm<BF16, true>)
