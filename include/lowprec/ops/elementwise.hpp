// convert and transform: widen, compute in fp32, round once.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

#include "lowprec/ops/launch.hpp"
#include "lowprec/ops/machinery/checks.hpp"
#include "lowprec/ops/machinery/functor.hpp"

namespace lowprec {
namespace detail {

struct identity {
  static constexpr bool lanewise = true;
  template <class Lane>
  LOWPREC_LANEWISE Lane operator()(const Lane& x) const {
    return x;
  }
};

// Elements, at which an array of floats or doubles alone is 64 MB.
template <class Wide>
inline constexpr index_t min_streamed_size = (index_t{64} << 20) / index_t{sizeof(Wide)};

// Stores `values(cursor)` over a range of `output`, past a CPU's caches if it `streams`.
template <class Team, class Output, class Prepared, class Overflow, class Values>
LOWPREC_LANEWISE void store_each(const Team& team, const Output& output, index_t begin, index_t end,
                                 [[maybe_unused]] bool streams, const Prepared& rounding,
                                 Overflow overflow, const Values& values) {
  using cursor = typename Team::cursor;
  if constexpr (std::is_pointer_v<Output> && requires { Team::can_stream; }) {
    team.template each_piece<1, 1>(
        output, begin, end, streams,
        [&](index_t first, index_t count, Output place) LOWPREC_INLINE {
          team.each(0, count, [&](const cursor& in_piece) LOWPREC_INLINE {
            const cursor at{first + in_piece.index, in_piece.count};
            store_lanes<typename Team::isa>(place + in_piece.index, values(at), at.count,
                                            draw<typename Team::bits>(rounding, at.index),
                                            overflow);
          });
        });
  } else {
    team.each(begin, end, [&](const cursor& at) LOWPREC_INLINE {
      at.store(output, values(at), rounding, overflow);
    });
  }
}

// Each array is a pointer or a view, and at least one holds doubles.
template <class Rounding, class Overflow, class Target, class Source>
struct convert_doubles_body {
  Target target;
  Source source;
  Rounding rounding;
  bool outgrows_caches;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    store_each(team, target, begin, end, outgrows_caches, prepare(rounding), Overflow{},
               [&](const typename Team::cursor& at) LOWPREC_INLINE {
                 prefetch_ahead(at, source);
                 return at.load(source);
               });
  }
};

// std::tuple cannot be read in device code without a special flag.
template <std::size_t Position, class Array>
struct numbered_input {
  Array array;
};

template <class F, class Rounding, class Overflow, class Output, class... Inputs>
struct transform_body : Inputs... {
  F f;
  Rounding rounding;
  Output output;
  bool outgrows_caches;

  template <class Team>
  LOWPREC_LANEWISE void operator()(const Team& team, index_t begin, index_t end) const {
    const auto prepared = prepare(rounding);
    if constexpr (is_plain_narrowing && requires { Team::can_stream; }) {
      // Short pieces suit the memory, and longer ones repay setting up the noise.
      constexpr index_t lines = std::same_as<Rounding, stochastic> ? 4 : 1;
      team.template each_piece<lines, 8>(
          output, begin, end, outgrows_caches,
          [&](index_t first, index_t count, Output place)
              LOWPREC_INLINE { narrow<typename Team::isa>(first, count, place, prepared); });
    } else {
      const auto store = [&](const auto& at) LOWPREC_INLINE {
        at.store(output, this->evaluate(at), prepared, Overflow{});
      };
      if constexpr (is_plain_widening && requires { typename Team::for_floats; }) {
        typename Team::for_floats{}.each(begin, end, store);
      } else {
        team.each(begin, end, store);
      }
    }
  }

  template <class Isa>
  LOWPREC_LANEWISE auto evaluate(const cursor<Isa>& at) const {
    return call_on_lanes<Isa>(f, at.count, at.load(Inputs::array)...);
  }

 private:
  // Other work is seldom bound by memory, or by packing its results.
  static constexpr bool is_plain_narrowing =
      std::same_as<F, identity> && std::is_pointer_v<Output> &&
      (std::same_as<decltype(Inputs::array), const float*> && ...);

  static constexpr bool is_plain_widening =
      std::same_as<F, identity> && std::same_as<Output, float*> && !is_plain_narrowing;

  template <class Isa, class T, class Prepared>
  LOWPREC_LANEWISE void narrow(index_t first, index_t count, T* place,
                               const Prepared& prepared) const {
    using bits = typename Isa::u32;
    constexpr int width = Isa::width;
    constexpr int together = sizeof(std::uint32_t) / sizeof(T);
    const auto load = [&](index_t i, int some) LOWPREC_INLINE {
      const cursor<Isa> at{first + i, some};
      (at.prefetch(Inputs::array, outgrows_caches ? chunk_size : 0), ...);
      return this->evaluate(at);
    };
    index_t i = 0;
    // One store packs several registers. Half has an instruction of its own.
    if constexpr (!std::same_as<T, half> &&
                  requires(bits(&codes)[together]) { Isa::narrow(codes); }) {
      for (; i + together * width <= count; i += together * width) {
        bits codes[together];
        unroll<together>([&](int j) LOWPREC_INLINE {
          codes[j] =
              encode<format_of<T>, binary32, Overflow>(lane::to_bits(load(i + j * width, width)),
                                                       draw<bits>(prepared, first + i + j * width));
        });
        Isa::template store<std::uint32_t>(place + i, Isa::narrow(codes), width);
      }
    } else {
      for (; i + width <= count; i += width)
        store_lanes<Isa>(place + i, load(i, width), width, draw<bits>(prepared, first + i),
                         Overflow{});
    }
    for (; i < count; i += width) {
      const auto some = static_cast<int>(smaller(count - i, width));
      store_lanes<Isa>(place + i, load(i, some), some, draw<bits>(prepared, first + i), Overflow{});
    }
  }
};

// Unchecked. Each array is a pointer to `size` contiguous elements, or a view of that many.
template <class Exec, class F, class Rounding, class Overflow, class Output, class... Inputs>
void transform_arrays(const Exec& exec, index_t size, const F& f, const Rounding& rounding,
                      Overflow /*overflow*/, const Output& output, const Inputs&... inputs) {
  [&]<std::size_t... I>(std::index_sequence<I...>) {
    using body = transform_body<F, Rounding, Overflow, Output, numbered_input<I, Inputs>...>;
    launch_ranges(exec, size,
                  body{{inputs}..., f, rounding, output, size >= min_streamed_size<float>});
  }
  (std::index_sequence_for<Inputs...>{});
}

// By trying, because `fegetround` misses a mode that was set for the vector unit alone.
inline bool processor_rounds_to_nearest() {
  const volatile double over_a_tie = 1 + 0x1.8p-24;
  const volatile double under_a_tie = 1 + 0x1p-25;
  return static_cast<float>(over_a_tie) > static_cast<float>(under_a_tie);
}

// The same for a conversion between these element types.
template <class From, class To, class Exec, class Rounding, class Overflow, class Target,
          class Source>
void convert_arrays(const Exec& exec, index_t size, const Rounding& rounding, Overflow overflow,
                    const Target& target, const Source& source) {
  if constexpr (is_double<From> && std::same_as<To, float> &&
                std::same_as<Rounding, nearest_even> && std::same_as<Overflow, no_saturate>) {
    // The instruction is four times as fast, but follows the caller's rounding mode.
    if (processor_rounds_to_nearest())
      return convert_arrays<From, To>(exec, size, nearest_in_hardware{}, overflow, target, source);
  }
  if constexpr (is_double<From> || is_double<To>) {
    launch_ranges(exec, size,
                  convert_doubles_body<Rounding, Overflow, Target, Source>{
                      target, source, rounding, size >= min_streamed_size<double>});
  } else {
    transform_arrays(exec, size, identity{}, rounding, overflow, target, source);
  }
}

// Checks the arrays of an element-wise operation, and calls f(output, inputs...) with what a cursor
// takes: pointers, if all are contiguous.
template <class Exec, class F, class Out, std::size_t Rank, class... In, std::size_t... InRank>
void with_elementwise_arrays(std::string_view operation, const Exec& exec, const F& f,
                             const array_view<Out, Rank>& output,
                             const array_view<In, InRank>&... inputs) {
  check_real_types<Out, In...>();
  static_assert(((InRank == Rank) && ...), "lowprec: inputs and output must have the same rank");
  (check_shape(operation, "an input", inputs, output.shape()), ...);
  detail::check_distinct_elements(operation, "the output", output);
  (check_in_place_or_apart(operation, output, inputs), ...);
  (check_reach(operation, exec, "an input", inputs), ...);
  check_reach(operation, exec, "the output", output);
  if (output.is_contiguous() && (inputs.is_contiguous() && ...)) {
    f(output.data(), const_data(inputs)...);
  } else {
    f(output, with_any_strides(inputs)...);
  }
}

template <class>
using as_float = float;

template <class Exec, class F, class Rounding, class Overflow, class Out, std::size_t Rank,
          class... In, std::size_t... InRank>
void transform_views(std::string_view operation, const Exec& exec, const F& f,
                     const Rounding& rounding, Overflow overflow,
                     const array_view<Out, Rank>& output, const array_view<In, InRank>&... inputs) {
  check_element_types<Out, In...>();
  check_policies<Rounding, Overflow>();
  static_assert(std::invocable<const F&, as_float<In>...>,
                "lowprec: the functor must be const-callable with one float per input");
  const auto run = [&](const auto&... arrays) {
    transform_arrays(exec, output.size(), f, checked_rounding(operation, exec, rounding), overflow,
                     arrays...);
  };
  with_elementwise_arrays(operation, exec, run, output, inputs...);
}

// For an operation from one array to another of its shape, either of which may be packed. Checks
// them, and calls f(source, target) with what a cursor takes: pointers, if both are contiguous.
template <class Exec, any_view Source, any_view Target, class F>
void with_checked_arrays(std::string_view operation, const Exec& exec, const Source& source,
                         const Target& target, const F& f) {
  static_assert(Source::rank == Target::rank, "lowprec: source and target must have the same rank");
  check_shape(operation, "the source", source, target.shape());
  detail::check_distinct_elements(operation, "the target", memory_of(target));
  check_operand(operation, exec, "the source", memory_of(source), "the target", memory_of(target));
  check_reach(operation, exec, "the target", memory_of(target));
  if (source.is_contiguous() && target.is_contiguous()) {
    f(const_data(source), target.data());
  } else if constexpr (is_packed<Source>) {
    if constexpr (!is_packed<Target>) f(const_data(source), target);
  } else {
    const array_view<const typename Source::value_type, Source::rank> any_strides = source;
    if constexpr (is_packed<Target>) {
      f(any_strides, target.data());
    } else {
      f(any_strides, target);
    }
  }
}

}  // namespace detail

/// Writes each element of `source` to `target`, in the target's type. Either may hold doubles.
template <class Exec, class From, std::size_t FromRank, class To, std::size_t ToRank,
          class Rounding = nearest_even, class Overflow = no_saturate>
void convert(const Exec& exec, const array_view<From, FromRank>& source,
             const array_view<To, ToRank>& target, const Rounding& rounding = {},
             Overflow overflow = {}) {
  detail::check_policies<Rounding, Overflow>();
  const auto run = [&](const auto& to, const auto& from) {
    detail::convert_arrays<From, To>(exec, target.size(),
                                     detail::checked_rounding("convert", exec, rounding), overflow,
                                     to, from);
  };
  detail::with_elementwise_arrays("convert", exec, run, target, source);
}

/// The same to or from a `packed` array.
template <class Exec, detail::any_view Source, detail::any_view Target,
          class Rounding = nearest_even, class Overflow = no_saturate>
requires detail::is_packed<Source> || detail::is_packed<Target>
void convert(const Exec& exec, const Source& source, const Target& target,
             const Rounding& rounding = {}, Overflow overflow = {}) {
  using from_type = typename Source::element_type;
  using to_type = typename Target::element_type;
  detail::check_real_types<to_type, from_type>();
  detail::check_policies<Rounding, Overflow>();
  detail::with_checked_arrays(
      "convert", exec, source, target, [&](const auto& from, const auto& to) {
        detail::convert_arrays<from_type, to_type>(
            exec, target.size(), detail::checked_rounding("convert", exec, rounding), overflow, to,
            from);
      });
}

/// `transform(exec, f, inputs..., output)` sets `output[i] = f(inputs[i]...)`. A rounding, and then
/// an overflow policy, may follow. The output may be one of the inputs.
template <class Exec, class F, class... Arguments>
void transform(const Exec& exec, const F& f, const Arguments&... arguments) {
  constexpr std::size_t views = (std::size_t{detail::is_view<Arguments>} + ... + 0);
  constexpr std::size_t policies = sizeof...(Arguments) - views;
  static_assert(views >= 1 && policies <= 2,
                "lowprec: transform takes input views, an output view, then optionally a rounding "
                "and an overflow policy");

  const std::tuple all{arguments..., nearest_even{}, no_saturate{}};
  constexpr std::size_t overflow_at = policies == 2 ? views + 1 : sizeof...(Arguments) + 1;
  [&]<std::size_t... I>(std::index_sequence<I...>) {
    detail::transform_views("transform", exec, std::decay_t<const F&>(f), std::get<views>(all),
                            std::get<overflow_at>(all), std::get<views - 1>(all),
                            std::get<I>(all)...);
  }
  (std::make_index_sequence<views - 1>{});
}

}  // namespace lowprec
