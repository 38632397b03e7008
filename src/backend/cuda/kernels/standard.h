// NVRTC has no standard library. It is given this file under the name of each standard header that
// the kernels include, and no other compiler sees what is in it.
#if defined(__CUDACC_RTC__) && !defined(SPARSESYNC_STANDARD_H)
#define SPARSESYNC_STANDARD_H

namespace std {

using size_t = decltype(sizeof(0));
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long;

int8_t signed_twin(uint8_t);
int16_t signed_twin(uint16_t);
int32_t signed_twin(uint32_t);
int64_t signed_twin(uint64_t);
template <typename T>
using make_signed_t = decltype(signed_twin(T{}));

template <typename T, size_t kSize>
struct array {
  constexpr T& operator[](size_t index) { return items[index]; }
  constexpr const T& operator[](size_t index) const { return items[index]; }
  static constexpr size_t size() { return kSize; }

  T items[kSize];
};

template <typename T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}
template <typename T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}
template <typename T>
constexpr T clamp(T value, T low, T high) {
  return min(max(value, low), high);
}

inline int popcount(uint32_t bits) {
  return __popc(bits);
}
inline int popcount(uint64_t bits) {
  return __popcll(bits);
}
inline int countr_zero(uint32_t bits) {
  return __clz(__brev(bits));
}
inline int countr_zero(uint64_t bits) {
  return __clzll(__brevll(bits));
}
inline int bit_width(uint64_t value) {
  return 64 - __clzll(value);
}

template <typename To, typename From>
To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

}  // namespace std

#endif
