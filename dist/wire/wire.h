#pragma once

#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

// Turns a struct with a `fields()` tuple into bytes and back. Numbers go as they lie in memory;
// strings and vectors follow a 32-bit length.
namespace lockstep::dist::detail {

template <class T>
concept WireSequence = requires(T sequence) { sequence.emplace_back(); };

template <class T>
void encode_into(std::string& bytes, T& value) {
  if constexpr (std::is_arithmetic_v<T>) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  } else if constexpr (std::is_same_v<T, std::string> || WireSequence<T>) {
    auto size = static_cast<uint32_t>(value.size());
    encode_into(bytes, size);
    for (auto& element : value) encode_into(bytes, element);
  } else {
    std::apply([&](auto&... field) { (encode_into(bytes, field), ...); }, value.fields());
  }
}

// Consumes the front of `bytes`. A length is never trusted: nothing grows ahead of its bytes.
template <class T>
bool decode_from(std::string_view& bytes, T& value) {
  if constexpr (std::is_arithmetic_v<T>) {
    static_assert(!std::is_same_v<T, bool>, "not every byte is a bool");
    if (bytes.size() < sizeof value) return false;
    std::memcpy(&value, bytes.data(), sizeof value);
    bytes.remove_prefix(sizeof value);
    return true;
  } else if constexpr (std::is_same_v<T, std::string>) {
    uint32_t size = 0;
    if (!decode_from(bytes, size) || size > bytes.size()) return false;
    value = bytes.substr(0, size);
    bytes.remove_prefix(size);
    return true;
  } else if constexpr (WireSequence<T>) {
    uint32_t size = 0;
    bool intact = decode_from(bytes, size);
    for (; intact && size > 0; --size) intact = decode_from(bytes, value.emplace_back());
    return intact;
  } else {
    return std::apply([&](auto&... field) { return (decode_from(bytes, field) && ...); },
                      value.fields());
  }
}

template <class T>
std::string encode(T value) {
  std::string bytes;
  encode_into(bytes, value);
  return bytes;
}

// Empty unless the bytes are exactly one T.
template <class T>
std::optional<T> decode(std::string_view bytes) {
  T value{};
  if (!decode_from(bytes, value) || !bytes.empty()) return std::nullopt;
  return value;
}

}  // namespace lockstep::dist::detail
