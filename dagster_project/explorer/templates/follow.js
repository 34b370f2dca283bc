// Polls /version, and shows a notice when a run has published since this page was rendered.
const notice = document.getElementById("published");
setInterval(async () => {
  if (document.hidden || !notice.hidden) return;
  const response = await fetch("/version").catch(() => null);
  notice.hidden = !response?.ok || (await response.text()) === notice.dataset.version;
}, 3000);
