#include "apps/commands/table_flags.h"

#include "apps/cli/refuse.h"
#include "apps/data/encoding.h"
#include "apps/data/table/records.h"
#include "apps/data/table/text.h"

namespace lockstep::apps::table {

void add_flags(cli::Command& command, Options& options) {
  add_names_flag(command, "--ignore", options.ignore, "Tables: columns that are not inputs");
  add_names_flag(command, "--categorical", options.categorical,
                 "Tables: columns of categories, even if they look like numbers");
  command.flag("--task", options.task, "Whether the target is a class or a number")
      .one_of({"auto", "classify", "regress"});
  command
      .flag("--holdout", options.holdout,
            "The share of rows kept for testing; default: 0.2 of a table, 0 of arrays")
      .at_least(0)
      .at_most(0.9);
  add_decimal_flag(command, options.decimal);
  command.flag("--verbatim", options.verbatim,
               "Tables: keep Yes and yes apart, and keep NA as a class");
}

void add_encoding_flag(cli::Command& command, std::string& encoding, const std::string& help) {
  const auto store = [&encoding](const std::string& name) {
    if (!is_known_encoding(name))
      refuse(
          "takes a name from `iconv -l`, such as utf-8, utf-16le, windows-1250, iso-8859-1, gbk or "
          "shift_jis, but got {}",
          shown(name));
    encoding = name;
  };
  command.custom("--encoding", help, store).value_name("NAME");
}

void add_decimal_flag(cli::Command& command, std::string& decimal) {
  command.flag("--decimal", decimal, "Tables: the decimal mark, where 1,234 is ambiguous")
      .one_of({"auto", "point", "comma"});
}

void add_names_flag(cli::Command& command, const std::string& flag, std::vector<std::string>& names,
                    const std::string& help) {
  const auto store = [flag, &names](const std::string& text) {
    for (RecordReader reader(text, ',', flag); reader.next();)
      names.insert(names.end(), reader.fields().begin(), reader.fields().end());
  };
  command.custom(flag, help, store).value_name("A,B").repeats = true;
}

}  // namespace lockstep::apps::table
