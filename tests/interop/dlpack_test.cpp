// What DLPack's header specifies. libtorch_test.cpp trades tensors with PyTorch.
#include "lowprec/dlpack.hpp"

#include "support/checks.hpp"

TEST_CASE("a DLPack tensor may lack strides and have an offset, and a wrong one is refused") {
  lp::bfloat16 memory[8]{};
  std::int64_t shape[] = {2, 3};
  const DLTensor tensor{memory, {kDLCPU, 0}, 2, {kDLBfloat, 16, 1}, shape, nullptr, 4};
  const auto view = lp::from_dlpack<const lp::bfloat16, 2>(tensor);
  CHECK((&view(1, 2) == memory + 7 && view.is_contiguous()));

  CHECK_REFUSED("has code 4, 16 bits", lp::from_dlpack<lp::half, 2>(tensor));
  CHECK_REFUSED("has 2 axes, not 1", lp::from_dlpack<lp::bfloat16, 1>(tensor));
  CHECK_REFUSED("on a device of type 1, not 2", lp::from_dlpack<lp::bfloat16, 2>(tensor, kDLCUDA));
  DLTensor odd = tensor;
  odd.byte_offset = 1;
  CHECK_REFUSED("not aligned", lp::from_dlpack<lp::bfloat16, 2>(odd));
}

TEST_CASE("a view is described to DLPack with its strides") {
  lp::half memory[6]{};
  DLManagedTensor* const managed = lp::to_dlpack(lp::transposed(lp::view(memory, 2, 3)));
  const DLTensor& tensor = managed->dl_tensor;
  CHECK((tensor.data == memory && tensor.ndim == 2 && tensor.shape[0] == 3 &&
         tensor.strides[1] == 3));
  CHECK((tensor.dtype.code == kDLFloat && tensor.dtype.bits == 16 &&
         tensor.device.device_type == kDLCPU));
  managed->deleter(managed);
}

TEST_CASE("bool is a type of its own") {
  bool mask[3] = {true, false, true};
  DLManagedTensor* const managed = lp::to_dlpack(lp::view(mask, 3));
  const DLTensor& tensor = managed->dl_tensor;
  CHECK((tensor.dtype.code == 6 && tensor.dtype.bits == 8));  // kDLBool, from DLPack 0.8 on
  CHECK(&lp::from_dlpack<bool, 1>(tensor)(2) == mask + 2);
  CHECK_REFUSED("has code 6", lp::from_dlpack<std::uint8_t, 1>(tensor));
  managed->deleter(managed);
}
