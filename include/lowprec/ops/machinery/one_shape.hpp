// The checks of a call whose arrays are contiguous and all have one shape.
#pragma once

#include "lowprec/ops/gradient.hpp"
#include "lowprec/ops/machinery/dense_arguments.hpp"

namespace lowprec::detail {

// The output may be any of the inputs. Returns false if it is a gradient that is skipped.
template <class Exec, class Output, class First, class... Others>
bool check_one_shape(std::string_view operation, const Exec& exec, std::string_view output_name,
                     const Output& output, std::initializer_list<std::string_view> input_names,
                     const First& first, const Others&... others) {
  check_element_types<typename Output::element_type>();
  dense_arguments call(operation, exec);
  const std::string_view* name = input_names.begin();
  call.reads(*name, first);
  (call.reads(*++name, others, first.shape()), ...);
  if (!is_view<Output> && !is_given(output)) return false;
  call.writes(output_name, output, first.shape(), input_names);
  return true;
}

}  // namespace lowprec::detail
