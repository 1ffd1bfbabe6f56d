// Conversions. Most kernels are compiled only from or to float, which holds every narrow value, or
// from double. Any
// other pair of types takes two steps, one piece at a time, and still rounds only once.
#include <algorithm>
#include <limits>
#include <type_traits>

#include "arrays/binding.hpp"
#include "lowprec/ops/round_to.hpp"
#include "own_threads.hpp"

namespace lowprec::python::arrays {
namespace {

constexpr std::tuple formats{choice<float>{"float32"},
                             choice<bfloat16>{"bfloat16"},
                             choice<half>{"float16"},
                             choice<float8_e4m3fn>{"float8_e4m3fn"},
                             choice<float8_e5m2>{"float8_e5m2"},
                             choice<float8_e4m3fnuz>{"float8_e4m3fnuz"},
                             choice<float8_e5m2fnuz>{"float8_e5m2fnuz"},
                             choice<float6_e2m3fn>{"float6_e2m3fn"},
                             choice<float6_e3m2fn>{"float6_e3m2fn"},
                             choice<float4_e2m1fn>{"float4_e2m1fn"},
                             choice<float8_e8m0fnu>{"float8_e8m0fnu"}};
constexpr auto targets =
    std::tuple_cat(formats, std::tuple{choice<tfloat32>{"tfloat32"}, choice<double>{"float64"}});
constexpr auto sources = std::tuple_cat(
    formats, std::tuple{choice<double>{"float64"}, choice<long double>{"longdouble"},
                        choice<std::int64_t>{"int64"}, choice<std::uint64_t>{"uint64"}});

// Some elements of a conversion. The first has the number `first` in the whole array.
struct piece {
  const void* source;
  void* target;
  index_t size;
  index_t first = 0;
  std::uint64_t seed = 0;
};

template <class T, class... Listed>
constexpr bool is_one_of = (std::same_as<T, Listed> || ...);

constexpr index_t staged_size = 2048;  // elements that stay in the first cache

using step = void (*)(const own_threads&, const piece&);

// `lp::convert`, without its second kernel for arrays that are not contiguous.
template <class From, class To, class Rounding = nearest_even, class Overflow = no_saturate>
void convert_in_lanes(const own_threads& exec, const piece& part) {
  detail::convert_arrays<From, To>(exec, part.size, rounding_with<Rounding>(part.seed, part.first),
                                   Overflow{}, static_cast<To*>(part.target),
                                   static_cast<const From*>(part.source));
}

// From doubles, for a piece that is staged. One kernel for each rounding serves every format, and
// leaves values that the usual conversion takes exactly.
template <class To, class Rounding, class Overflow>
void round_and_convert(const own_threads& exec, const piece& part) {
  static const detail::format_rounder<double> rounder("cast", runtime_format::of<To>(), Overflow{});
  alignas(64) double rounded[staged_size];
  detail::round_arrays(exec, part.size, static_cast<const double*>(part.source), &rounded[0],
                       rounder, rounding_with<Rounding>(part.seed, part.first));
  convert_in_lanes<double, To>(exec, {rounded, part.target, part.size});
}

// To doubles that round as the exact values would.
template <class From>
void widen_to_doubles(const own_threads& /*exec*/, const piece& part) {
  std::transform(static_cast<const From*>(part.source),
                 static_cast<const From*>(part.source) + part.size,
                 static_cast<double*>(part.target), detail::widened<From>);
}

// Whether a conversion from doubles has a kernel of its own.
template <class To, class Rounding, class Overflow>
constexpr bool is_direct = is_one_of<To, double, float8_e8m0fnu> ||
                           (is_one_of<Rounding, nearest_even, stochastic> &&
                            std::same_as<Overflow, no_saturate>);

// Policies that give the same bits share one kernel, which shortens the build.
template <class To, class Rounding, class Overflow>
step rounding_step(bool takes_doubles) {
  constexpr bool stays_finite = is_one_of<Rounding, toward_zero, to_odd>;
  using overflow =
      std::conditional_t<!std::numeric_limits<To>::has_quiet_NaN ||
                             (stays_finite && std::same_as<Overflow, saturate_keep_inf>),
                         no_saturate, Overflow>;
  using of_floats = std::conditional_t<is_one_of<To, float, double>, nearest_even, Rounding>;
  using of_doubles = std::conditional_t<std::same_as<To, double>, nearest_even, Rounding>;
  if (!takes_doubles) return convert_in_lanes<float, To, of_floats, overflow>;
  if constexpr (is_direct<To, Rounding, Overflow>) {
    return convert_in_lanes<double, To, of_doubles, overflow>;
  } else {
    return round_and_convert<To, Rounding, overflow>;
  }
}

// One step that does the work of `widen` and a rounding, or null. Two take a quarter longer, so the
// commonest casts from 16 bits have kernels of their own.
template <class To, class Rounding, class Overflow>
step joint_step([[maybe_unused]] step widen) {
  if constexpr (std::same_as<To, float> && std::same_as<Overflow, no_saturate>) return widen;
  if constexpr (std::same_as<To, double> && std::same_as<Overflow, no_saturate>) {
    if (widen == convert_in_lanes<bfloat16, float>) return convert_in_lanes<bfloat16, double>;
    if (widen == convert_in_lanes<half, float>) return convert_in_lanes<half, double>;
  }
  if constexpr (is_one_of<To, float8_e4m3fn, float8_e5m2> &&
                is_one_of<Rounding, nearest_even, stochastic>) {
    if (widen == convert_in_lanes<bfloat16, float>)
      return convert_in_lanes<bfloat16, To, Rounding, Overflow>;
    if (widen == convert_in_lanes<half, float>)
      return convert_in_lanes<half, To, Rounding, Overflow>;
  }
  return nullptr;
}

struct conversion {
  piece whole;
  index_t source_bytes = 0;  // of an element
  index_t target_bytes = 0;
  bool goes_through_doubles = false;
  step widen = nullptr;  // null if `round` reads the source itself
  step round = nullptr;
  bool round_is_staged = false;

  template <class To, class Rounding, class Overflow>
  void end_in() {
    const step joint = goes_through_doubles ? nullptr : joint_step<To, Rounding, Overflow>(widen);
    if (joint != nullptr) widen = nullptr;
    round = joint != nullptr ? joint : rounding_step<To, Rounding, Overflow>(goes_through_doubles);
    round_is_staged = goes_through_doubles && !is_direct<To, Rounding, Overflow>;
  }

  void run(const own_threads& exec) const {
    if (!round_is_staged && widen == nullptr) return round(exec, whole);
    launch_ranges(exec, whole.size, [this](const auto& /*team*/, index_t begin, index_t end) {
      run_range(begin, end);
    });
  }

  [[gnu::noinline]] void run_range(index_t begin, index_t end) const {
    constexpr own_threads alone{.threads = 1};
    alignas(64) std::byte staged[staged_size * sizeof(double)];
    for (index_t first = begin; first < end; first += staged_size) {
      const index_t size = std::min(end - first, staged_size);
      const void* source = static_cast<const std::byte*>(whole.source) + first * source_bytes;
      void* const target = static_cast<std::byte*>(whole.target) + first * target_bytes;
      if (widen != nullptr) widen(alone, {source, staged, size}), source = staged;
      round(alone, {source, target, size, first, whole.seed});
    }
  }
};

void convert_array(nb::handle source_array, std::string_view from, nb::handle target_array,
                   std::string_view to, std::string_view rounding, std::string_view overflow,
                   std::uint64_t seed) {
  const auto source = memory::to_read(source_array);
  const auto target = memory::to_write(target_array);
  compute(source.size(), [&] {
    if (source.size() != target.size()) detail::fail("cast", "the arrays' sizes differ");
    conversion job{{nullptr, nullptr, source.size(), 0, seed}};
    choose("the source's type", from, sources, [&]<class From>(choice<From>) {
      job.whole.source = source.elements<const From>().data();
      job.source_bytes = sizeof(From);
      job.goes_through_doubles = !element<From>;
      if constexpr (!element<From> && !std::same_as<From, double>) {
        job.widen = widen_to_doubles<From>;
      } else if constexpr (element<From> && !std::same_as<From, float>) {
        job.widen = convert_in_lanes<From, float>;
      }
    });
    choose("dtype", to, targets, [&]<class To>(choice<To>) {
      job.whole.target = target.elements<To>().data();
      job.target_bytes = sizeof(To);
      choose("rounding", rounding, roundings, [&]<class Rounding>(choice<Rounding>) {
        choose("overflow", overflow, overflows,
               [&]<class Overflow>(choice<Overflow>) { job.end_in<To, Rounding, Overflow>(); });
      });
    });
    job.run(own_threads{});
  });
}

}  // namespace

void bind_cast(nb::module_& module) { module.def("convert", convert_array); }

}  // namespace lowprec::python::arrays
