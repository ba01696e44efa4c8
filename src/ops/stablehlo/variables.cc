// Variables, and the optimizers that are one op.
#include "ops/stablehlo/translation.h"

namespace graphshard::hlo {
namespace {

// An optimizer's operands by their names in its signature: whole tensors, or one row of each.
class Update {
 public:
  explicit Update(Op& c) : c_(c) {
    for (int i = 0; i < c.size(); ++i) values_.push_back(is_variable(i) ? c.read(i) : c[i]);
  }

  Tensor& operator[](std::string_view name) { return values_.at(c_.place_of(name)); }
  bool has(std::string_view name) const { return c_.place_of(name) >= 0; }
  bool flag(std::string_view key) const { return c_.flag(key); }

  void apply(void (*rule)(Update&)) {
    if (has("indices")) return apply_by_rows(rule);
    rule(*this);
    for (const int64_t i : variables()) c_.write(i, values_[i]);
  }

 private:
  bool is_variable(int operand) const {
    return c_.node.input(operand).type() == DataType::kResource;
  }
  Shape variables() const {
    return filtered(span_of(0, c_.size()), [&](int i) { return is_variable(i); });
  }

  // One after another, as a row may come twice.
  void apply_by_rows(void (*rule)(Update&)) {
    const Tensor indices = c_.places_to_update((*this)["indices"], {values_[0].dim(0)});
    const Tensor gradients = (*this)["grad"];
    const Shape places = variables();
    const Tensor count = select(c_.is_sound(), c_.code.integer(indices.size()), 0);
    Tensors carried = mapped(places, [&](int64_t i) { return values_[i]; });
    carried.push_back(c_.code.integer(0));
    const auto next = [&](Tensors now) {
      const Tensor index = expand(take(indices, now.back()), 0);
      (*this)["grad"] = take(gradients, now.back());
      for (size_t v = 0; v < places.size(); ++v) values_[places[v]] = gather(now[v], index);
      rule(*this);
      for (size_t v = 0; v < places.size(); ++v)
        now[v] = scatter(now[v], index, values_[places[v]]);
      now.back() = now.back() + 1;
      return now;
    };
    const Tensors last = repeat(
        carried, [&](const Tensors& now) { return now.back() < count; }, next);
    for (size_t v = 0; v < places.size(); ++v) c_.write_guarded(places[v], last[v]);
  }

  Op& c_;
  Tensors values_;
};

template <void (*Rule)(Update&)>
void updated(Op& c) {
  Update(c).apply(Rule);
}

Tensor sign(X x) { return unary("sign", x); }
Tensor squared(X x) { return x * x; }
// An average that keeps so much of itself.
X decay(Tensor& average, X kept, X now) { return average = average + (now - average) * (1 - kept); }
void descend(Update& u, X step) { u["var"] = u["var"] - step; }

void gradient_descent(Update& u) { descend(u, u["alpha"] * u["delta"]); }

void momentum(Update& u) {
  X speed = u["accum"] = u["accum"] * u["momentum"] + u["grad"];
  descend(u, u["lr"] * (u.flag("use_nesterov") ? u["grad"] + speed * u["momentum"] : speed));
}

void keras_momentum(Update& u) {
  X speed = u["accum"] = u["accum"] * u["momentum"] - u["grad"] * u["lr"];
  descend(u, u.flag("use_nesterov") ? u["grad"] * u["lr"] - speed * u["momentum"] : -speed);
}

void adam(Update& u) {
  const Tensor rate = u["lr"] * sqrt(1 - u["beta2_power"]) / (1 - u["beta1_power"]);
  Tensor mean = decay(u["m"], u["beta1"], u["grad"]);
  Tensor spread = decay(u["v"], u["beta2"], squared(u["grad"]));
  if (u.flag("use_nesterov")) decay(mean, u["beta1"], u["grad"]);
  if (u.has("vhat")) spread = u["vhat"] = maximum(u["vhat"], spread);
  descend(u, mean * rate / (sqrt(spread) + u["epsilon"]));
}

void adamax(Update& u) {
  u["v"] = maximum(u["beta2"] * u["v"], abs(u["grad"]));
  descend(u, u["lr"] / (1 - u["beta1_power"]) *
                 (decay(u["m"], u["beta1"], u["grad"]) / (u["v"] + u["epsilon"])));
}

void adadelta(Update& u) {
  decay(u["accum"], u["rho"], squared(u["grad"]));
  const Tensor step =
      sqrt(u["accum_update"] + u["epsilon"]) * rsqrt(u["accum"] + u["epsilon"]) * u["grad"];
  decay(u["accum_update"], u["rho"], squared(step));
  descend(u, step * u["lr"]);
}

void adagrad(Update& u) {
  if (u.flag("update_slots")) u["accum"] = u["accum"] + squared(u["grad"]);
  descend(u, u["grad"] * u["lr"] / (sqrt(u["accum"]) + (u.has("epsilon") ? u["epsilon"] : 0)));
}

void rms_prop(Update& u) {
  Tensor spread = decay(u["ms"], u["rho"], squared(u["grad"]));
  if (u.has("mg")) spread = spread - squared(decay(u["mg"], u["rho"], u["grad"]));
  descend(u,
          u["mom"] = u["mom"] * u["momentum"] + u["grad"] * u["lr"] / sqrt(spread + u["epsilon"]));
}

void ftrl(Update& u) {
  const Tensor scale = u.flag("multiply_linear_by_lr") ? u["lr"] : like(u["lr"], 1);
  const auto inertia = [&] { return power(u["accum"], -u["lr_power"]) * (scale / u["lr"]); };
  const Tensor before = inertia();
  u["accum"] = u["accum"] + squared(u["grad"]);
  const Tensor pull =
      u.has("l2_shrinkage") ? u["grad"] + 2 * u["l2_shrinkage"] * u["var"] : u["grad"];
  X linear = u["linear"] = u["linear"] + pull * scale - (inertia() - before) * u["var"];
  const Tensor least = u["l1"] * scale;
  u["var"] = select(abs(linear) > least,
                    (least * sign(linear) - linear) / (inertia() + 2 * u["l2"] * scale), 0);
}

void proximal(Update& u) {
  X gradient = u[u.has("grad") ? "grad" : "delta"];
  if (u.has("accum")) u["accum"] = u["accum"] + squared(gradient);
  const Tensor rate = u.has("accum") ? u["lr"] * rsqrt(u["accum"]) : u["alpha"];
  const Tensor moved = u["var"] - gradient * rate;
  u["var"] =
      sign(moved) * maximum(abs(moved) - rate * maximum(u["l1"], 0), 0) / (1 + u["l2"] * rate);
}

void by_sign(Update& u) {
  const Tensor agreement =
      u["sign_decay"] * sign(u["grad"]) * sign(decay(u["m"], u["beta"], u["grad"]));
  descend(u, u["lr"] * (u.has("alpha") ? u["alpha"] + agreement : exp(u["logbase"] * agreement)) *
                 u["grad"]);
}

void change_by(Op& c, std::string_view op) {
  if (c[1].shape != c.read(0).shape)
    invalid("the shape {} is not the variable's", shape_text(c[1].shape));
  c.write(0, binary(op, c.read(0), c[1]));
}

}  // namespace

Translations variable_translations() {
  return {
      {"VarHandleOp", +[](Op& c) -> Items { return {Item::handle(c.own_slot())}; }},
      {"ReadVariableOp", +[](Op& c) -> Items { return {c.held_by(0)}; }},
      {"VarIsInitializedOp",
       +[](Op& c) { return c.code.integer(c.has_value(c.slot(0)), DataType::kBool); }},
      {"DisableCopyOnRead", +[](Op&) {}},
      {"AssignVariableOp", +[](Op& c) { c.write(0, c[1]); }},
      {"AssignAddVariableOp", +[](Op& c) { change_by(c, "add"); }},
      {"AssignSubVariableOp", +[](Op& c) { change_by(c, "subtract"); }},
      {"ResourceStridedSliceAssign",
       +[](Op& c) { c.write(0, with_strided_slice(c, c.read(0), c[4])); }},
      {"ResourceApplyGradientDescent", updated<gradient_descent>},
      {"ResourceApplyMomentum ResourceSparseApplyMomentum", updated<momentum>},
      {"ResourceApplyKerasMomentum ResourceSparseApplyKerasMomentum", updated<keras_momentum>},
      {"ResourceApplyAdam ResourceApplyAdamWithAmsgrad", updated<adam>},
      {"ResourceApplyAdaMax", updated<adamax>},
      {"ResourceApplyAdadelta ResourceSparseApplyAdadelta", updated<adadelta>},
      {"ResourceApplyAdagrad ResourceApplyAdagradV2 ResourceSparseApplyAdagrad "
       "ResourceSparseApplyAdagradV2",
       updated<adagrad>},
      {"ResourceApplyRMSProp ResourceApplyCenteredRMSProp ResourceSparseApplyRMSProp "
       "ResourceSparseApplyCenteredRMSProp",
       updated<rms_prop>},
      {"ResourceApplyFtrl ResourceApplyFtrlV2 ResourceSparseApplyFtrl ResourceSparseApplyFtrlV2",
       updated<ftrl>},
      {"ResourceApplyProximalGradientDescent ResourceApplyProximalAdagrad "
       "ResourceSparseApplyProximalGradientDescent ResourceSparseApplyProximalAdagrad",
       updated<proximal>},
      {"ResourceApplyAddSign ResourceApplyPowerSign", updated<by_sign>},
  };
}

}  // namespace graphshard::hlo
