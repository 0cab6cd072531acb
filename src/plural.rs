//! Number agreement in messages.

/// Returns `count` followed by `noun`, which must have a regular plural: "1 pair", "2 pairs".
pub fn format_count<T: std::fmt::Display + PartialEq + From<u8>>(count: T, noun: &str) -> String {
    let suffix = if count == T::from(1) { "" } else { "s" };
    format!("{count} {noun}{suffix}")
}
