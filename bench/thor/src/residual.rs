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

pub fn print_table(title: &str, rows: &[Residual]) {
    println!("| {title} | Measured | Modelled | Error | Allowed |\n|---|---|---|---|---|");
    for row in rows {
        let digits = match row.measured {
            ..10.0 => 2,
            ..1000.0 => 1,
            _ => 0,
        };
        let allowed = row.tolerance.map(|tolerance| format!("{:.0}%", tolerance * 100.0)).unwrap_or_default();
        let verdict = if row.is_a_miss() { ", **missed**" } else { "" };
        let Residual { name, measured, modelled, .. } = row;
        println!(
            "| {name} | {measured:.digits$} | {modelled:.digits$} | {:+.1}% | {allowed}{verdict} |",
            row.error() * 100.0
        );
    }
    println!();
}
