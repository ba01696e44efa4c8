# cmake -DINPUT=file -DOUTPUT=file.cc -DNAME=kName -P embed.cmake
# Defines `const std::string_view graphshard::kName` as the file's bytes.
file(READ "${INPUT}" hex HEX)
string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${hex}")
string(LENGTH "${hex}" digits)
file(WRITE "${OUTPUT}" "#include <string_view>
namespace graphshard {
extern const std::string_view ${NAME};
const std::string_view ${NAME}(\"${bytes}\", ${digits} / 2);
}
")
