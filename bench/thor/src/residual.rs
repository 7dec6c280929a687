//! A measurement beside what the model gives for it.

pub struct Residual {
    pub name: String,
    pub measured: f64,
    pub modelled: f64,
    /// The relative error that was allowed before the model was made.
    pub tolerance: Option<f64>,
}

impl Residual {
    pub fn new(name: impl Into<String>, measured: f64, modelled: f64) -> Self {
        Self { name: name.into(), measured, modelled, tolerance: None }
    }

    pub fn within(self, tolerance: f64) -> Self {
        Self { tolerance: Some(tolerance), ..self }
    }

    pub fn error(&self) -> f64 {
        self.modelled / self.measured - 1.0
    }

    pub fn is_a_miss(&self) -> bool {
        self.tolerance.is_some_and(|tolerance| self.error().abs() > tolerance)
    }
}

/// A table in Markdown, as the docs have it.
pub fn table(title: &str, rows: &[Residual]) -> String {
    let has_tolerances = rows.iter().any(|row| row.tolerance.is_some());
    let (heading, rule) = if has_tolerances { (" Allowed |", "---|") } else { ("", "") };
    let mut text = format!("| {title} | Measured | Modelled | Error |{heading}\n|---|---|---|---|{rule}\n");
    for row @ Residual { name, measured, modelled, tolerance } in rows {
        let digits = match measured {
            ..10.0 => 2,
            ..1000.0 => 1,
            _ => 0,
        };
        text +=
            &format!("| {name} | {measured:.digits$} | {modelled:.digits$} | {:+.1}% |", row.error() * 100.0);
        if let Some(tolerance) = tolerance {
            text +=
                &format!(" {:.0}%{} |", tolerance * 100.0, if row.is_a_miss() { ", **missed**" } else { "" });
        }
        text += "\n";
    }
    text
}
