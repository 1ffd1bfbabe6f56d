#include "lowprec/compiled/transformer.hpp"

namespace lowprec::detail {
LOWPREC_DETAIL_TRANSFORMER(template)
}  // namespace lowprec::detail
