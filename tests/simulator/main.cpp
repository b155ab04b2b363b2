// The real kernel source, built against the simulator's PTX wrappers. SOURCE is its file.
#include "machine.h"
#include SOURCE

extern "C" __attribute__((visibility("default")))
const char* simulate(const char* name, const Arguments* arguments, const simulator::Launch* launch) {
#if SECOND_KERNEL
  if (std::string(name) == "finish") return simulator::run([=] { SECOND_KERNEL_NAME(*arguments); }, *launch);
#endif
  return simulator::run([=] { KERNEL_NAME(*arguments); }, *launch);
}
