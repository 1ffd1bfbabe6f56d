// The scalar types alone, with their rounding, limits, mathematics and text. Cheap to include.
#pragma once

#include "lowprec/core/hide_macros.hpp"

#include "lowprec/number/basic_float.hpp"
#include "lowprec/number/classify.hpp"
#include "lowprec/number/complex.hpp"
#include "lowprec/number/format.hpp"
#include "lowprec/number/fresh_noise.hpp"
#include "lowprec/number/lane.hpp"
#include "lowprec/number/lane_math.hpp"
#include "lowprec/number/limits.hpp"
#include "lowprec/number/literals.hpp"
#include "lowprec/number/math.hpp"
#include "lowprec/number/random.hpp"
#include "lowprec/number/rounded.hpp"
#include "lowprec/number/rounding.hpp"
#include "lowprec/number/streams.hpp"
#include "lowprec/number/text.hpp"

#include "lowprec/core/restore_macros.hpp"
