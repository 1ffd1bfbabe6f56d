#include "lowprec/compiled/ops.hpp"

namespace lowprec::detail {
LOWPREC_DETAIL_ARRAYS(template)
}  // namespace lowprec::detail
