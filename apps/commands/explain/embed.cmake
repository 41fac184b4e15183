# cmake -DOUTPUT=FILE -P embed.cmake: puts page/ together, as the constants that page.h declares.
set(folder ${CMAKE_CURRENT_LIST_DIR}/page)
file(READ ${folder}/page.html page)
foreach(name page.css common.js labels.js loss.js ranks.js timeline.js replay.js reduction.js
             prediction.js forecast.js what_if.js main.js)
  file(READ ${folder}/${name} contents)
  # Each is a literal of its own, as MSVC takes none over 16 KB.
  string(REPLACE "/* ${name} */" ")page\" R\"page(${contents})page\" R\"page(" page "${page}")
endforeach()
string(REPLACE "/* data */" ")page\";\nconst std::string_view kPageAfterData = R\"page(" page "${page}")
file(WRITE ${OUTPUT} "#include \"apps/commands/explain/page.h\"
namespace lockstep::apps::explain {
const std::string_view kPageBeforeData = R\"page(${page})page\";
}
")
