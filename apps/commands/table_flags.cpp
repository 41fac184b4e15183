#include "apps/commands/table_flags.h"

#include "apps/data/table/records.h"

namespace lockstep::apps::table {

void add_flags(cli::Command& command, Options& options) {
  add_names_flag(command, "--ignore", options.ignore, "Tables: columns that are not inputs");
  add_names_flag(command, "--categorical", options.categorical,
                 "Tables: columns of categories, even if they look like numbers");
  command.flag("--task", options.task, "Tables: whether the target is a class or a number")
      .one_of({"auto", "classify", "regress"});
  command.flag("--holdout", options.holdout, "Tables: the share of rows kept for testing")
      .at_least(0)
      .at_most(0.9);
  add_decimal_flag(command, options.decimal);
  command.flag("--verbatim", options.verbatim, "Tables: keep categories such as Yes and yes apart");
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
