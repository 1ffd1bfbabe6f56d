#include "lowprec/compiled/training.hpp"

namespace lowprec::detail {
LOWPREC_DETAIL_UPDATES(template)
}  // namespace lowprec::detail
