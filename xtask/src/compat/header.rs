//! What the C header promises. cbindgen writes it, so its layout is regular.

/// One line for each constant, type and function, and for each field with its place in its struct.
pub fn promises(header: &str) -> Vec<String> {
    let lines = header.lines().map(|line| line.split("//").next().unwrap_or(line).trim());
    let lines = lines.filter(|line| !["", r#"extern "C" {"#, "}"].contains(line));
    let (directives, code): (Vec<_>, Vec<_>) = lines.partition(|line| line.starts_with('#'));
    let constants = directives.into_iter().filter(|line| line.starts_with("#define"));
    let mut promises = Vec::from_iter(constants.map(String::from));

    let code = code.join(" ");
    let mut statements = code.split_terminator(';').map(str::trim);
    while let Some(statement) = statements.next() {
        let Some((name, first)) = statement.split_once(" { ") else {
            promises.push(statement.into());
            continue;
        };
        let fields = [first].into_iter().chain(statements.by_ref().take_while(|it| !it.starts_with('}')));
        promises
            .extend(fields.enumerate().map(|(place, field)| format!("{name}, field {place:02}: {field}")));
    }
    promises
}

#[cfg(test)]
mod tests {
    use super::promises;

    #[test]
    fn every_declaration_is_a_line_and_a_field_has_its_place() {
        let header = r#"
            #include <stdint.h>
            // Fine; {really}.
            #define OK 0
            typedef struct stats {
              // First.
              uint64_t size;
              uint64_t live;
            } stats;
            extern "C" {
            int get(struct stats *stats,
                    size_t bytes);
            }  // extern "C""#;
        let expected = [
            "#define OK 0",
            "typedef struct stats, field 00: uint64_t size",
            "typedef struct stats, field 01: uint64_t live",
            "int get(struct stats *stats, size_t bytes)",
        ];
        assert_eq!(promises(header), expected);
    }
}
