//! Text from clients and files, as logs and reports may show it.

/// Escapes control characters, so that the text can neither forge a line nor steer a terminal.
pub fn on_one_line(text: &str) -> String {
    // Beside the usual ones, these separate lines or reorder them.
    let is_control =
        |char: char| char.is_control() || matches!(char, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut line = String::with_capacity(text.len());
    for char in text.chars() {
        if is_control(char) {
            line.extend(char.escape_default());
        } else {
            line.push(char);
        }
    }
    line
}
