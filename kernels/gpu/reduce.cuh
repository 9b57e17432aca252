// A reduction of one vector from each rank: widen, fold in rank order, round once.
//
// Both reducers start from the operation's identity, which leaves rank 0's bits as they are (the
// identity of a floating-point sum is -0).
#pragma once

#include <limits>
#include <type_traits>

#include "formats.cuh"

// The fast one.
template <class Format>
struct Sum {
    static constexpr int batch = 8;
    float sums[Format::count];

    OH_DEVICE explicit Sum(const oh_arguments &)
    {
        OH_UNROLL
        for (float &sum : sums)
            sum = -0.0f;
    }

    OH_DEVICE void fold(const Vector (&vectors)[batch], uint32_t present)
    {
        OH_UNROLL
        for (int peer = 0; peer < batch; peer++) {
            if (peer > 0 && peer >= present)
                break;
            OH_UNROLL
            for (int i = 0; i < Format::count; i++)
                sums[i] += Format::widen(vectors[peer], i);
        }
    }

    OH_DEVICE Vector result() const
    {
        return narrow<Format>(sums);
    }
};

template <class Value>
struct Operations {
    static constexpr bool floating = std::is_floating_point_v<Value>;
    using Limits = std::numeric_limits<Value>;
    using Bits = std::conditional_t<sizeof(Value) == 8, uint64_t, uint32_t>;
    using Wrapping = std::conditional_t<floating, Value, Bits>;
    static constexpr Value highest = floating ? Limits::infinity() : Limits::max();
    static constexpr Value lowest = floating ? -Limits::infinity() : Limits::min();

    static OH_DEVICE Value identity(uint32_t op)
    {
        return op == ONEHOP_MAX    ? lowest
               : op == ONEHOP_MIN  ? highest
               : op == ONEHOP_PROD ? Value(1)
                                   : -Value(0);
    }

    static OH_DEVICE Value add(Value a, Value b)
    {
        return static_cast<Wrapping>(a) + static_cast<Wrapping>(b);
    }

    static OH_DEVICE Value multiply(Value a, Value b)
    {
        return static_cast<Wrapping>(a) * static_cast<Wrapping>(b);
    }

    // -0 is below +0, and a NaN wins.
    static OH_DEVICE Value extreme(Value a, Value b, bool maximum)
    {
        if constexpr (floating) {
            Bits x = bit_cast<Bits>(a), y = bit_cast<Bits>(b);
            if (a == b)
                return bit_cast<Value>(maximum ? x & y : x | y);
            if (a != a || b != b)
                return a + b;
        }
        return (a < b) == maximum ? b : a;
    }
};

// Every type and operation, chosen at run time.
struct AnyReduction {
    static constexpr int batch = 4;
    const oh_arguments &args;
    Vector storage[4] = {};

    OH_DEVICE explicit AnyReduction(const oh_arguments &arguments) : args(arguments)
    {
        with_format(args.dtype, [&](auto format) {
            using Value = typename decltype(format)::Value;
            update(format, [&](Value, int) { return Operations<Value>::identity(args.op); });
        });
    }

    // A loop, to keep one copy of each type's code.
    OH_DEVICE void fold(Vector (&vectors)[batch], uint32_t present)
    {
        OH_NO_UNROLL
        for (uint32_t peer = 0; peer < present; peer++) {
            with_format(args.dtype, [&](auto format) { fold_one(format, vectors[0]); });
            OH_UNROLL
            for (int i = 1; i < batch; i++)
                vectors[i - 1] = vectors[i];
        }
    }

    OH_DEVICE Vector result()
    {
        Vector rounded;
        with_format(args.dtype, [&](auto format) {
            using Format = decltype(format);
            using Value = typename Format::Value;
            Value values[Format::count];
            read(format, values);
            if (args.op == ONEHOP_AVG)
                average(format, values);
            rounded = narrow<Format>(values);
        });
        return rounded;
    }

  private:
    template <class Format, class Value>
    OH_DEVICE void read(Format, Value *values) const
    {
        using Stored = Plain<Value>;
        OH_UNROLL
        for (int i = 0; i < Format::count; i++)
            values[i] = Stored::widen(storage[i / Stored::count], i % Stored::count);
    }

    template <class Format, class Change>
    OH_DEVICE void update(Format format, Change change)
    {
        using Stored = Plain<typename Format::Value>;
        typename Format::Value values[Format::count];
        read(format, values);
        OH_UNROLL
        for (int i = 0; i < Format::count; i++)
            values[i] = change(values[i], i);
        OH_UNROLL
        for (int i = 0; i < Format::count / Stored::count; i++)
            storage[i] = narrow<Stored>(values + i * Stored::count);
    }

    template <class Format>
    OH_DEVICE void fold_one(Format format, const Vector &v)
    {
        using Value = typename Format::Value;
        using Op = Operations<Value>;
        bool maximum = args.op == ONEHOP_MAX;
        if (args.op == ONEHOP_PROD)
            update(format, [&](Value a, int i) { return Op::multiply(a, Format::widen(v, i)); });
        else if (maximum || args.op == ONEHOP_MIN)
            update(format,
                   [&](Value a, int i) { return Op::extreme(a, Format::widen(v, i), maximum); });
        else
            update(format, [&](Value a, int i) { return Op::add(a, Format::widen(v, i)); });
    }

    template <class Format, class Value>
    OH_DEVICE void average(Format, Value *values) const
    {
        // An 8-bit sum has to wrap before it is divided.
        constexpr bool wraps = std::is_integral_v<Value> && Format::count == 16;
        OH_UNROLL
        for (int i = 0; i < Format::count; i++) {
            if constexpr (wraps)
                values[i] = Format::widen(splat(values[i]), 0);
            values[i] /= static_cast<Value>(args.world_size);
        }
    }
};
