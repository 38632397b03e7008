#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// Quantities as people read and write them. Prefixes are decimal.
namespace sparsesync {

std::string format_bytes(double bytes);                // "61.3 kB"
std::string format_bandwidth(double bits_per_second);  // "2.5 Gbit/s"
std::string format_seconds(double seconds);            // "31 ms"
std::string format_share(double share);                // "1.02%"
std::string format_ratio(double ratio);                // "212x"

// Bits per second, from such as "100Mbit", "10 Gbps" or "1.5GB/s". Absent for a bare number, and
// for "mb/s", which could be either.
std::optional<double> parse_bandwidth(std::string_view text);
// Bytes, from such as "65536", "8MiB" or "1.5 GB". Absent for "8M" and "8Mb", which could be
// either.
std::optional<std::uint64_t> parse_size(std::string_view text);

// Zero where the whole is.
inline double fraction(double part, double whole) {
  return whole == 0 ? 0 : part / whole;
}

}  // namespace sparsesync
