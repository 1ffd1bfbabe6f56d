#include "lowprec/compiled/ops.hpp"

namespace lowprec::detail {
LOWPREC_DETAIL_PRODUCTS(template)
}  // namespace lowprec::detail
