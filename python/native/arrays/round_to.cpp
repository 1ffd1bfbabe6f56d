// Rounding to a format that is chosen at run time.
#include "lowprec/ops/round_to.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>

#include "arrays/binding.hpp"
#include "own_threads.hpp"

namespace lowprec::python::arrays {
namespace {

template <special_values Specials>
using specials_choice = choice<std::integral_constant<special_values, Specials>>;

constexpr std::tuple wide_types{choice<float>{"float32"}, choice<double>{"float64"}};
constexpr std::tuple all_specials{
    specials_choice<special_values::ieee>{"ieee"},
    specials_choice<special_values::nan_only>{"nan_only"},
    specials_choice<special_values::nan_for_negative_zero>{"nan_for_negative_zero"},
    specials_choice<special_values::none>{"none"}};

// The members of a `runtime_format`, with the special values by their name.
using format_members = std::tuple<int, int, bool, std::string_view, std::optional<int>>;

runtime_format format_from(const format_members& members) {
  const auto& [exponent_bits, mantissa_bits, subnormals, specials, bias] = members;
  runtime_format format{exponent_bits, mantissa_bits, subnormals, {}, bias};
  choose("specials", specials, all_specials,
         [&]<class Chosen>(choice<Chosen>) { format.specials = Chosen::value; });
  return format;
}

void round_array(nb::handle source_array, std::string_view type, nb::handle target_array,
                 const format_members& members, std::string_view rounding,
                 std::string_view overflow, std::uint64_t seed) {
  const auto source = memory::to_read(source_array);
  const auto target = memory::to_write(target_array);
  compute(source.size(), [&] {
    if (source.size() != target.size()) detail::fail("round_to", "the arrays' sizes differ");
    choose("the array's type", type, wide_types, [&]<class Wide>(choice<Wide>) {
      choose("overflow", overflow, overflows, [&]<class Overflow>(choice<Overflow>) {
        const detail::format_rounder<Wide> rounder("round_to", format_from(members), Overflow{});
        choose("rounding", rounding, roundings, [&]<class Rounding>(choice<Rounding>) {
          detail::round_arrays(own_threads{}, source.size(), source.elements<const Wide>().data(),
                               target.elements<Wide>().data(), rounder,
                               rounding_with<Rounding>(seed));
        });
      });
    });
  });
}

}  // namespace

void bind_round_to(nb::module_& module) { module.def("round_to", round_array); }

}  // namespace lowprec::python::arrays
