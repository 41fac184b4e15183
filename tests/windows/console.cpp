// console ORDER_FILE COMMAND...: runs a command, and does to its processes what a console or Task
// Manager would, once the file says "ctrl-c", "close" or "kill NUMBER". They are numbered from 0,
// in the order of their starts.
#include <fstream>
#include <map>

#include "lockstep/dist/os/windows/command_line.h"
#include "lockstep/kernels/os/windows/win32.h"

namespace {

std::vector<HANDLE> processes_in(HANDLE job) {
  struct {
    JOBOBJECT_BASIC_PROCESS_ID_LIST list;
    ULONG_PTR more[64];
  } found{};
  QueryInformationJobObject(job, JobObjectBasicProcessIdList, &found, sizeof found, nullptr);
  std::multimap<uint64_t, HANDLE> by_start;
  const ULONG_PTR* ids = found.list.ProcessIdList;
  for (DWORD i = 0; i < found.list.NumberOfProcessIdsInList; ++i) {
    HANDLE process = OpenProcess(PROCESS_ALL_ACCESS, FALSE, static_cast<DWORD>(ids[i]));
    FILETIME start, unused;
    GetProcessTimes(process, &start, &unused, &unused, &unused);
    by_start.emplace(uint64_t{start.dwHighDateTime} << 32 | start.dwLowDateTime, process);
  }
  std::vector<HANDLE> processes;
  for (const auto& [start, process] : by_start) processes.push_back(process);
  return processes;
}

// As Windows does it: on a new thread in that process.
void send_event(HANDLE process, DWORD_PTR event) {
  const FARPROC routine = GetProcAddress(GetModuleHandleW(L"kernelbase"), "CtrlRoutine");
  const auto start = reinterpret_cast<LPTHREAD_START_ROUTINE>(reinterpret_cast<void*>(routine));
  CreateRemoteThread(process, nullptr, 0, start, reinterpret_cast<void*>(event), 0, nullptr);
}

}  // namespace

int main(int argc, char** argv) {
  HANDLE job = CreateJobObjectW(nullptr, nullptr);
  JOBOBJECT_EXTENDED_LIMIT_INFORMATION limits{};
  limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE;
  SetInformationJobObject(job, JobObjectExtendedLimitInformation, &limits, sizeof limits);
  std::wstring line = lockstep::dist::detail::command_line({argv + 2, argv + argc});
  STARTUPINFOW start{.cb = sizeof start};
  PROCESS_INFORMATION child{};
  if (CreateProcessW(nullptr, line.data(), nullptr, nullptr, TRUE, CREATE_SUSPENDED, nullptr,
                     nullptr, &start, &child) == 0)
    return 127;
  AssignProcessToJobObject(job, child.hProcess);
  ResumeThread(child.hThread);

  std::string order;
  size_t number = 0;
  while (order.empty() && WaitForSingleObject(child.hProcess, 5) == WAIT_TIMEOUT)
    std::ifstream(argv[1]) >> order >> number;
  const std::vector<HANDLE> processes = processes_in(job);
  if (order == "kill") TerminateProcess(processes.at(number), 1);
  for (HANDLE process : processes) {
    if (order == "ctrl-c") send_event(process, CTRL_C_EVENT);
    if (order == "close") send_event(process, CTRL_CLOSE_EVENT);
  }
  // For the others too, so that closing the job does not hide one that was left behind.
  for (HANDLE process : processes) WaitForSingleObject(process, INFINITE);
  DWORD code = 0;
  GetExitCodeProcess(child.hProcess, &code);
  return static_cast<int>(code);
}
