#include "lowprec/compiled/training.hpp"

namespace lowprec::detail {
LOWPREC_DETAIL_OPTIMIZER(template)
}  // namespace lowprec::detail
