#include "lowprec/compiled/training.hpp"

namespace lowprec::detail {
LOWPREC_DETAIL_LAYERS(template)
}  // namespace lowprec::detail
