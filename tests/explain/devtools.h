#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "tests/support/process.h"

namespace lockstep::test {

// A tab of Chromium with its network switched off, driven through DevTools' pipes. Unlike events
// that a script makes, these keys move the focus and the sliders.
class Tab {
 public:
  using Json = nlohmann::json;

  Tab(const std::string& chromium, const std::filesystem::path& page)
      : browser_({"sh", "-c", R"(exec "$@" 3<"$0/commands" 4>"$0/replies")", folder_.path(),
                  chromium, "--headless", "--no-sandbox", "--disable-gpu", "--no-first-run",
                  "--disable-background-networking", "--disable-component-update",
                  "--host-resolver-rules=MAP * ~NOTFOUND", "--remote-debugging-pipe",
                  "--user-data-dir=" + (folder_ / "profile").string()}) {
    const Json target = call("Target.createTarget", {{"url", "about:blank"}})["targetId"];
    session_ =
        call("Target.attachToTarget", {{"targetId", target}, {"flatten", true}})["sessionId"];
    for (const char* domain : {"Page.enable", "Runtime.enable", "Network.enable"}) call(domain);
    call("Network.emulateNetworkConditions",
         {{"offline", true}, {"latency", 0}, {"downloadThroughput", -1}, {"uploadThroughput", -1}});
    call("Emulation.setFocusEmulationEnabled", {{"enabled", true}});
    call("Page.navigate", {{"url", "file://" + page.string()}});
    eventually(
        [&] { return value_of("location.protocol + document.readyState") == "file:complete"; });
  }
  // So that it stops writing to its profile before that is removed.
  ~Tab() {
    session_.clear();
    send("Browser.close", Json::object());
    browser_.wait(10);
  }

  Json value_of(const std::string& script) {
    return call("Runtime.evaluate",
                {{"expression", script}, {"returnByValue", true}})["result"]["value"];
  }

  void press(const std::string& key) {
    static const std::map<std::string, int> kCodes = {
        {"Tab", 9},        {"Enter", 13},      {"End", 35},      {"Home", 36},
        {"ArrowLeft", 37}, {"ArrowRight", 39}, {"ArrowDown", 40}};
    for (const char* type : {"keyDown", "keyUp"}) {
      call("Input.dispatchKeyEvent", {{"type", type},
                                      {"key", key},
                                      {"windowsVirtualKeyCode", kCodes.at(key)},
                                      {"text", key == "Enter" ? "\r" : ""}});
    }
  }

  // How often the browser has reported this event.
  int count(const std::string& event) { return events_[event]; }

 private:
  // Open both ways, so that neither end waits for the other to open it.
  struct Fifo {
    explicit Fifo(const std::filesystem::path& path)
        : fd((mkfifo(path.c_str(), 0600), open(path.c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC))) {}
    ~Fifo() { ::close(fd); }
    Fifo(const Fifo&) = delete;
    const int fd;
  };

  bool send(const std::string& method, const Json& parameters) {
    Json command = {{"id", ++last_id_}, {"method", method}, {"params", parameters}};
    if (!session_.empty()) command["sessionId"] = session_;
    const std::string text = command.dump() + '\0';
    return write(commands_.fd, text.data(), text.size()) == std::ssize(text);
  }

  std::optional<Json> take_reply() {
    char piece[4096];
    for (ssize_t bytes; (bytes = read(replies_.fd, piece, sizeof piece)) > 0;)
      unread_.append(piece, bytes);
    for (size_t end; (end = unread_.find('\0')) != unread_.npos;) {
      const Json message = Json::parse(unread_.substr(0, end));
      unread_.erase(0, end + 1);
      if (message.value("id", 0) == last_id_) return std::make_optional(message);
      ++events_[message.value("method", "")];
    }
    return std::nullopt;
  }

  Json call(const std::string& method, const Json& parameters = Json::object()) {
    std::optional<Json> reply;
    if (send(method, parameters)) {
      eventually([&] { return reply || (reply = take_reply()) || !browser_.running(); });
    }
    if (!reply) throw std::runtime_error(method + " got no reply: " + browser_.err());
    if (!reply->contains("result")) throw std::runtime_error(method + ": " + reply->dump());
    return (*reply)["result"];
  }

  const TempDir folder_;
  const Fifo commands_{folder_ / "commands"}, replies_{folder_ / "replies"};
  Process browser_;
  std::string session_, unread_;
  std::map<std::string, int> events_;
  int last_id_ = 0;
};

}  // namespace lockstep::test
