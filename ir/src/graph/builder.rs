//! Builds functions so that model code reads as the maths.

use super::{Format, Function, Module, Op, RmsNorm, Rope, Scores, Slice, Type, Value, VerifyError};

/// Keeps the first type error and reports it when the function is finished.
pub struct Builder<'m> {
    module: &'m mut Module,
    function: Function,
    scope: String,
    final_states: Vec<Value>,
    error: Option<VerifyError>,
}

impl Module {
    /// Adds an entry point. `body` declares the parameters and returns the results.
    pub fn define(
        &mut self,
        name: &str,
        body: impl FnOnce(&mut Builder) -> Vec<Value>,
    ) -> Result<(), VerifyError> {
        let mut b = Builder::new(self, name);
        let results = body(&mut b);
        let function = b.finish(results)?;
        self.functions.push(function);
        self.verify()
    }
}

impl<'m> Builder<'m> {
    pub(super) fn new(module: &'m mut Module, name: &str) -> Self {
        Self {
            module,
            function: Function::new(name),
            scope: String::new(),
            final_states: vec![],
            error: None,
        }
    }

    pub(super) fn finish(mut self, results: Vec<Value>) -> Result<Function, VerifyError> {
        self.function.results = [results, self.final_states].concat();
        self.error.map_or(Ok(self.function), Err)
    }

    pub fn ty(&self, value: Value) -> &Type {
        self.function.ty(value)
    }

    pub fn width(&self, value: Value) -> usize {
        self.ty(value).width()
    }

    /// Declares a parameter. A state declared inside a call becomes a parameter of the caller too.
    pub fn param(&mut self, ty: Type) -> Value {
        self.function.add_param(ty)
    }

    /// Returns the final version of a state. Keep states in the order they were declared.
    pub fn keep(&mut self, state: Value) {
        self.final_states.push(state);
    }

    /// Runs `body` with `name.` before the names of its weights.
    pub fn scope<T>(&mut self, name: &str, body: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.scope.len();
        self.scope += &format!("{name}.");
        let result = body(self);
        self.scope.truncate(outer);
        result
    }

    /// Builds `body` as a function of its own and calls it. Calls that build the same function
    /// share it, so that each distinct layer is optimised once.
    pub fn call<const N: usize>(
        &mut self,
        name: &str,
        scope: &str,
        args: &[Value],
        body: impl FnOnce(&mut Builder, &[Value]) -> [Value; N],
    ) -> [Value; N] {
        let mut inner = Builder::new(self.module, name);
        let params: Vec<Value> = self.function.types(args).into_iter().map(|ty| inner.param(ty)).collect();
        let results = body(&mut inner, &params);
        let callee = match inner.finish(results.to_vec()) {
            Ok(callee) => callee,
            Err(error) => return self.fail(error),
        };
        let mut inputs = args.to_vec();
        inputs.extend(callee.types(&callee.params[args.len()..]).into_iter().map(|state| self.param(state)));
        let types = callee.types(&callee.results);
        let op = Op::Call { function: self.intern(callee), scope: format!("{}{scope}", self.scope) };
        let results = self.function.push(op, inputs, types);
        self.final_states.extend(&results[N..]);
        std::array::from_fn(|index| results[index])
    }

    fn intern(&mut self, mut callee: Function) -> String {
        let stem = callee.name.clone();
        for suffix in 2.. {
            match self.module.function(&callee.name) {
                Some(known) if *known == callee => return callee.name,
                Some(_) => callee.name = format!("{stem}.{suffix}"),
                None => break,
            }
        }
        let name = callee.name.clone();
        self.module.functions.push(callee);
        name
    }

    /// Applies an op that has `N` results.
    pub fn apply<const N: usize>(&mut self, op: Op, inputs: &[Value]) -> [Value; N] {
        let cause = match op.infer(&self.function.types(inputs)) {
            Ok(types) if types.len() == N => {
                let results = self.function.push(op, inputs.to_vec(), types);
                return std::array::from_fn(|index| results[index]);
            }
            Ok(types) => format!("it has {} results, not {N}", types.len()),
            Err(cause) => cause,
        };
        let place = format!("`{}` in scope `{}`", op.name(), self.scope);
        self.fail(VerifyError { node: None, function: self.function.name.clone(), place, cause })
    }

    /// Records the error and returns placeholders, so that building can go on to the end.
    fn fail<const N: usize>(&mut self, error: VerifyError) -> [Value; N] {
        self.error.get_or_insert(error);
        [self.function.add_value(Type::rows(1)); N]
    }

    /// Applies an op that has one result.
    pub fn op(&mut self, op: Op, inputs: &[Value]) -> Value {
        let [result] = self.apply(op, inputs);
        result
    }

    pub fn weight(&mut self, name: &str, shape: &[usize]) -> Value {
        let op = Op::Weight { name: format!("{}{name}", self.scope) };
        self.function.push(op, vec![], vec![Type::Weight { format: Format::F32, shape: shape.to_vec() }])[0]
    }

    pub fn linear(&mut self, name: &str, x: Value, outputs: usize) -> Value {
        let w = self.weight(&format!("{name}.weight"), &[outputs, self.width(x)]);
        self.op(Op::Linear, &[x, w])
    }

    pub fn bias(&mut self, name: &str, x: Value) -> Value {
        let bias = self.weight(&format!("{name}.bias"), &[self.width(x)]);
        self.op(Op::Bias, &[x, bias])
    }

    /// Each chosen expert's linear. `name` has a `*` for the expert's number.
    pub fn expert_linear(
        &mut self,
        name: &str,
        x: Value,
        routes: Value,
        [outputs, depth]: [usize; 2],
    ) -> Value {
        let experts = self.ty(routes).shape()[0];
        let stack = self.weight(&format!("{name}.weight"), &[experts, outputs, depth]);
        self.op(Op::ExpertLinear, &[x, stack, routes])
    }

    /// Normalises each run of `dim` columns.
    pub fn rms_norm(&mut self, name: &str, x: Value, dim: usize, norm: RmsNorm) -> Value {
        let w = self.weight(&format!("{name}.weight"), &[dim]);
        self.op(Op::RmsNorm(norm), &[x, w])
    }

    pub fn add(&mut self, a: Value, b: Value) -> Value {
        self.op(Op::Add, &[a, b])
    }

    pub fn mul(&mut self, a: Value, b: Value) -> Value {
        self.op(Op::Mul, &[a, b])
    }

    pub fn silu(&mut self, x: Value) -> Value {
        self.op(Op::Silu, &[x])
    }

    pub fn sigmoid(&mut self, x: Value) -> Value {
        self.op(Op::Sigmoid, &[x])
    }

    pub fn attention(&mut self, q: Value, cache: Value) -> Value {
        self.op(Op::Attention(Scores::default()), &[q, cache])
    }

    pub fn slice(&mut self, x: Value, columns: Slice) -> Value {
        self.op(Op::Slice(columns), &[x])
    }

    pub fn rope(&mut self, x: Value, rope: Rope) -> Value {
        self.op(Op::Rope(rope), &[x])
    }
}
