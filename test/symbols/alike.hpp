// alike<A, B>: a caller that knows a type as A, and a library that has it as B, agree on the ABI.
#include <cstddef>
#include <type_traits>

template <class A, class B> constexpr bool alike();

template <class R, class... As, class S, class... Bs>
constexpr bool alike_functions(R (*)(As...), S (*)(Bs...))
{
    if constexpr (sizeof...(As) == sizeof...(Bs))
        return alike<R, S>() && (alike<As, Bs>() && ...);
    return false;
}

template <class T> constexpr bool is_number = std::is_integral_v<T> || std::is_enum_v<T>;

template <class A, class B> constexpr bool alike()
{
    using a = std::remove_cv_t<std::remove_pointer_t<A>>;
    using b = std::remove_cv_t<std::remove_pointer_t<B>>;

    if constexpr (std::is_same_v<A, B>)
        return true;
    else if constexpr (std::is_pointer_v<A> != std::is_pointer_v<B>)
        return false;
    else if constexpr (std::is_function_v<a>)
        return alike_functions(A{}, B{});
    else if constexpr (std::is_pointer_v<A> && std::is_void_v<a>)
        return true;
    else if constexpr (std::is_pointer_v<A>)
        return alike<a, b>();
    else
        return is_number<A> == is_number<B> && std::is_class_v<A> == std::is_class_v<B> &&
               sizeof(A) == sizeof(B);
}

#define SAME_MEMBER(ours, theirs, name)                                                            \
    (offsetof(ours, name) == offsetof(theirs, name) &&                                             \
     sizeof(((ours *)0)->name) == sizeof(((theirs *)0)->name))
