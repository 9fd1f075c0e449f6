// Shows the recorded result for a panel's settings. widget.py writes the form and packs the results.
async function unpack(text) {
  const bytes = Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function coordinates(steps) {
  let tenths = 0;
  return steps.split(" ").map((step) => ((tenths += Number(step)) / 10).toFixed(1));
}

function picture(packed) {
  const svg = packed.replace(/<polyline moves="([^;]*);([^"]*)"/g, (_, across, down) => {
    const ys = coordinates(down);
    return `<polyline points="${coordinates(across).map((x, at) => `${x},${ys[at]}`).join(" ")}"`;
  });
  const bytes = (letters) => String.fromCharCode(...new TextEncoder().encode(letters));
  return btoa(svg.replace(/[^\x00-\x7f]+/g, bytes));
}

function position(control) {
  const inputs = [...control.querySelectorAll("input")];
  return inputs[0].type === "checkbox" ? Number(inputs[0].checked) : inputs.findIndex((one) => one.checked);
}

async function start(form) {
  const { pieces, views } = await unpack(form.querySelector("script").textContent);
  const chosen = () => views[[...form.querySelectorAll(".control")].map(position).join()];
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("change", () => {
    const isMissing = !chosen();
    if (isMissing) {
      for (const input of form.querySelectorAll(".slider input")) input.checked = input.defaultChecked;
    }
    const html = chosen().map((number, at) => (at % 2 ? picture(pieces[number]) : pieces[number]));
    form.querySelector(".result").innerHTML = html.join("");
    const news = form.querySelector(".news");
    news.classList.toggle("shown", isMissing);
    news.textContent = isMissing
      ? "Those stops were not recorded for these settings, so they have gone back to their start."
      : form.querySelector(".result b").textContent;
  });
  form.querySelector("fieldset").disabled = false;
}

for (const form of document.querySelectorAll("form.live")) {
  start(form).catch(() => {
    const news = form.querySelector(".news");
    news.textContent = "This browser cannot open the recorded results. Use one from 2023 or later.";
    news.classList.add("shown");
  });
}
