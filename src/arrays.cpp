#include "lowprec/compiled/ops.hpp"

namespace lowprec::detail {
LOWPREC_DETAIL_ARRAYS(template)
#if defined(_OPENMP)
template class openmp_team<>;
#endif
}  // namespace lowprec::detail
